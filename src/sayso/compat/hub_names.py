"""Models and data sets that old scripts name without an owner, as the Hub once allowed."""

import os
import re
from functools import wraps
from types import ModuleType
from typing import Any

# By owner. A pattern covers a family of names.
_MODELS = {
    "openai-community": r"gpt2(-medium|-large|-xl)?|openai-gpt|roberta-(base|large)-openai-detector",
    "distilbert": r"distil(gpt2|roberta-base|bert-base-[\w-]+)",
    "google-t5": r"t5-(small|base|large|3b|11b)",
    "google-bert": r"bert-(base|large)-[\w-]+",
    "FacebookAI": r"(xlm-)?roberta-(base|large)[\w-]*|xlm-(mlm|clm)-[\w-]+",
    "albert": r"albert-\w+-v[12]",
    "xlnet": r"xlnet-(base|large)-cased",
    "Salesforce": r"ctrl",
    "almanach": r"camembert-base",
}
_DATASETS = {
    "stanfordnlp": r"imdb|sst|sst2|snli|sentiment140|coqa",
    "abisee": r"cnn_dailymail",
    "EdinburghNLP": r"xsum",
    "Salesforce": r"wikitext",
    "nyu-mll": r"glue|multi_nli",
    "aps": r"super_glue",
    "rajpurkar": r"squad|squad_v2",
    "openai": r"gsm8k|openai_humaneval",
    "allenai": r"c4|common_gen|openbookqa|ai2_arc|sciq|winogrande",
    "cornell-movie-review-data": r"rotten_tomatoes",
    "fancyzhx": r"ag_news|amazon_polarity|yelp_polarity|dbpedia_14",
    "Yelp": r"yelp_review_full",
    "dair-ai": r"emotion",
    "cardiffnlp": r"tweet_eval",
    "google": r"boolq|civil_comments",
    "google-research-datasets": r"go_emotions|mbpp|natural_questions|nq_open|paws|poem_sentiment",
    "mandarjoshi": r"trivia_qa",
    "hotpotqa": r"hotpot_qa",
    "truthfulqa": r"truthful_qa",
    "tau": r"commonsense_qa",
    "Rowan": r"hellaswag",
    "FiscalNote": r"billsum",
    "Skylion007": r"openwebtext",
    "Helsinki-NLP": r"opus_books",
    "ehovy": r"race",
    "microsoft": r"ms_marco",
    "facebook": r"anli",
    "cimec": r"lambada",
    "wmt": r"wmt1[4-9]",
}


def _with_owner(name: str, owners: dict[str, str]) -> str:
    return next((f"{owner}/{name}" for owner, names in owners.items() if re.fullmatch(names, name)), name)


def add_model_owners(http: ModuleType) -> None:
    """Patch `huggingface_hub.utils._http`. Only requests change, so an old cache still serves."""
    from huggingface_hub import constants

    before = http.hf_request_event_hook

    def add_owner(request: Any) -> Any:
        address = (
            rf"^({re.escape(constants.ENDPOINT)}/(?:api/models/)?)([\w.-]+)(?=$|\?|/(resolve|tree|revision)/)"
        )
        found = re.sub(address, lambda match: match[1] + _with_owner(match[2], _MODELS), str(request.url))
        request.url = type(request.url)(found)
        return before(request)

    vars(http)["hf_request_event_hook"] = add_owner
    http.close_session()


def add_dataset_owners(load: ModuleType) -> None:
    """Patch `datasets.load`. A local folder of that name still wins."""
    before = load.dataset_module_factory

    @wraps(before)
    def with_owner(path: str, *args: Any, **kwargs: Any) -> Any:
        return before(path if os.path.exists(path) else _with_owner(path, _DATASETS), *args, **kwargs)

    vars(load)["dataset_module_factory"] = with_owner
