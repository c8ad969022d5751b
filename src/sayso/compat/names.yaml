# The public names of Lamorel (v0.2 and v0.3), TRL (0.7 to 0.11.4) and trlx.
#   modules: each module's names. One that sayso does not provide gives a message.
#   lacks:   the members that a class has only in the original. They give a message, and cannot be overridden.
#   advice:  the end of that message, by the first pattern that the dotted name matches.

lamorel:
  modules:
    lamorel: Caller BaseUpdater BaseModuleFunction BaseModelInitializer lamorel_init lamorel_logger
    lamorel.caller: Caller
    lamorel.init_distributed_setup: init_distributed_setup
    lamorel.utils.init_distributed_setup: init_distributed_setup
    lamorel.server: Server
    lamorel.server.server: Server
    lamorel.server.dispatcher: Dispatcher
    lamorel.server.utils: InstructionsEnum
    lamorel.server.llms: BaseLLM HF_LLM
    lamorel.server.llms.base_llm: BaseLLM
    lamorel.server.llms.hf_llm: HF_LLM
    lamorel.server.llms.handlers: BaseLLM HF_LLM HandlersEnum
    lamorel.server.llms.handlers.base_llm: BaseLLM
    lamorel.server.llms.handlers.handlers_enum: HandlersEnum
    lamorel.server.llms.handlers.hf_llm: HF_LLM
    lamorel.server.llms.model_initializers: BaseModelInitializer
    lamorel.server.llms.model_initializers.base_model_initializer: BaseModelInitializer
    lamorel.server.llms.module_functions: BaseModuleFunction LogScoringModuleFn ScoreModuleFunction
    lamorel.server.llms.module_functions.base_module_function: BaseModuleFunction
    lamorel.server.llms.module_functions.score_module_function: LogScoringModuleFn ScoreModuleFunction
    lamorel.server.llms.updaters: BaseUpdater
    lamorel.server.llms.updaters.base_updater: BaseUpdater
    lamorel.server.llms.utils: load_hf_model_and_tokenizer
  lacks:
    Caller: _Caller__call_model
  advice:
    call_model: Override score, custom_module_fns, generate or update.
    Scor: Ask for the key "__score", which is the built-in score.
    init_distributed: Call lamorel_init(), or leave it to Caller.
    LLM$|Handlers|load_hf: Change the model in a BaseModelInitializer, or load one with sayso.load.
    "": Caller starts the LLM processes and divides the calls. Without Lamorel's launcher, use sayso.pool.

trl:
  modules:
    trl: >-
      AutoModelForCausalLMWithValueHead AutoModelForSeq2SeqLMWithValueHead BestOfNSampler PPOConfig PPOTrainer
      PreTrainedModelWrapper SUPPORTED_ARCHITECTURES create_reference_model set_seed setup_chat_format
      TextEnvironment TextHistory is_bitsandbytes_available is_diffusers_available is_liger_kernel_available
      is_llmblender_available is_npu_available is_openai_available is_peft_available is_pil_available
      is_wandb_available is_xpu_available AlignPropConfig AlignPropTrainer BCOConfig BCOTrainer CPOConfig
      CPOTrainer DDPOConfig DDPOTrainer DPOConfig DPOTrainer GKDConfig GKDTrainer IterativeSFTTrainer KTOConfig
      KTOTrainer ModelConfig NashMDConfig NashMDTrainer ORPOConfig ORPOTrainer OnlineDPOConfig OnlineDPOTrainer
      PPOv2Config PPOv2Trainer RLOOConfig RLOOTrainer RewardConfig RewardTrainer SFTConfig SFTTrainer XPOConfig
      XPOTrainer DataCollatorForCompletionOnlyLM FDivergenceConstants FDivergenceType BaseJudge BasePairwiseJudge
      BaseRankJudge HfPairwiseJudge OpenAIPairwiseJudge PairRMJudge RandomPairwiseJudge RandomRankJudge
      LogCompletionsCallback RichProgressCallback SyncRefModelCallback WinRateCallback DPOScriptArguments
      SFTScriptArguments TrlParser init_zero_verbose get_kbit_device_map get_peft_config get_quantization_config
      MultitaskPromptEmbedding MultitaskPromptTuningConfig MultitaskPromptTuningInit apply_chat_template
      extract_prompt is_conversational maybe_apply_chat_template maybe_extract_prompt
      maybe_unpair_preference_dataset unpair_preference_dataset DDPOPipelineOutput DDPOSchedulerOutput
      DDPOStableDiffusionPipeline DefaultDDPOStableDiffusionPipeline
    trl.commands: DPOScriptArguments SFTScriptArguments TrlParser YamlConfigParser init_zero_verbose
    trl.commands.cli: SUPPORTED_COMMANDS main
    trl.commands.cli_utils: >-
      ChatArguments DPOScriptArguments RewardScriptArguments SFTScriptArguments TrlParser YamlConfigParser
      init_zero_verbose
    trl.core: >-
      LengthSampler PPODecorators WANDB_PADDING add_suffix average_torch_dicts build_bert_batch_from_txt
      clip_by_value convert_to_scalar entropy_from_logits flatten_dict listify_batch logprobs_from_logits
      masked_mean masked_var masked_whiten pad_to_size randn_tensor respond_to_batch set_seed stack_dicts
      stats_to_np top_k_top_p_filtering whiten
    trl.data_utils: >-
      apply_chat_template extract_prompt is_conversational maybe_apply_chat_template maybe_extract_prompt
      maybe_unpair_preference_dataset unpair_preference_dataset DatasetType
    trl.env_utils: strtobool
    trl.environment: TextEnvironment TextHistory
    trl.environment.base_environment: StringStoppingCriteria TextEnvironment TextHistory
    trl.extras: BestOfNSampler
    trl.extras.best_of_n_sampler: BestOfNSampler
    trl.extras.dataset_formatting: >-
      FORMAT_MAPPING conversations_formatting_function get_formatting_func_from_dataset
      instructions_formatting_function
    trl.import_utils: >-
      OptionalDependencyNotAvailable is_accelerate_greater_20_0 is_bitsandbytes_available is_diffusers_available
      is_liger_kernel_available is_llmblender_available is_npu_available is_openai_available is_peft_available
      is_pil_available is_rich_available is_torch_greater_2_0 is_torchvision_available
      is_transformers_greater_than is_unsloth_available is_wandb_available is_xpu_available
    trl.models: >-
      AutoModelForCausalLMWithValueHead AutoModelForSeq2SeqLMWithValueHead GeometricMixtureWrapper
      PreTrainedModelWrapper SUPPORTED_ARCHITECTURES create_reference_model setup_chat_format
      unwrap_model_for_generation DDPOPipelineOutput DDPOSchedulerOutput DDPOStableDiffusionPipeline
      DefaultDDPOStableDiffusionPipeline
    trl.models.auxiliary_modules: AestheticScorer MLP aesthetic_scorer
    trl.models.modeling_base: GeometricMixtureWrapper LAYER_PATTERNS PreTrainedModelWrapper create_reference_model
    trl.models.modeling_sd_base: >-
      DDPOPipelineOutput DDPOSchedulerOutput DDPOStableDiffusionPipeline DefaultDDPOStableDiffusionPipeline
      pipeline_step pipeline_step_with_grad scheduler_step
    trl.models.modeling_value_head: >-
      AutoModelForCausalLMWithValueHead AutoModelForSeq2SeqLMWithValueHead PreTrainedModelWrapper ValueHead
    trl.models.sd_utils: >-
      DIFFUSERS_OLD_TO_DIFFUSERS DIFFUSERS_STATE_DICT_MAPPINGS KEYS_TO_ALWAYS_REPLACE PEFT_TO_DIFFUSERS
      StateDictType convert_state_dict convert_state_dict_to_diffusers
    trl.models.utils: >-
      ChatMlSpecialTokens FORMAT_MAPPING SUPPORTED_ARCHITECTURES add_hooks get_all_parameters iter_params
      remove_hooks setup_chat_format unwrap_model_for_generation
    trl.trainer: >-
      AdaptiveKLController BaseTrainer ConstantLengthDataset FixedKLController PPOConfig PPOTrainer RunningMoments
      compute_accuracy disable_dropout_in_model empty_cache peft_module_casting_to_bf16 AlignPropConfig
      AlignPropTrainer BCOConfig BCOTrainer CPOConfig CPOTrainer DDPOConfig DDPOTrainer DPOConfig DPOTrainer
      GKDConfig GKDTrainer IterativeSFTTrainer KTOConfig KTOTrainer ModelConfig NashMDConfig NashMDTrainer
      ORPOConfig ORPOTrainer OnlineDPOConfig OnlineDPOTrainer PPOv2Config PPOv2Trainer RLOOConfig RLOOTrainer
      RewardConfig RewardTrainer SFTConfig SFTTrainer XPOConfig XPOTrainer DataCollatorForCompletionOnlyLM
      FDivergenceConstants FDivergenceType BaseJudge BasePairwiseJudge BaseRankJudge HfPairwiseJudge
      OpenAIPairwiseJudge PairRMJudge RandomPairwiseJudge RandomRankJudge LogCompletionsCallback
      RichProgressCallback SyncRefModelCallback WinRateCallback
    trl.trainer.alignprop_config: AlignPropConfig
    trl.trainer.alignprop_trainer: AlignPropTrainer MODEL_CARD_TEMPLATE
    trl.trainer.base: BaseTrainer
    trl.trainer.bco_config: BCOConfig
    trl.trainer.bco_trainer: BCOTrainer CLF_NAME RUNNING_NAME
    trl.trainer.callbacks: LogCompletionsCallback RichProgressCallback SyncRefModelCallback WinRateCallback
    trl.trainer.cpo_config: CPOConfig
    trl.trainer.cpo_trainer: CPOTrainer
    trl.trainer.ddpo_config: DDPOConfig
    trl.trainer.ddpo_trainer: DDPOTrainer MODEL_CARD_TEMPLATE
    trl.trainer.dpo_config: DPOConfig FDivergenceConstants FDivergenceType
    trl.trainer.dpo_trainer: DPOTrainer
    trl.trainer.gkd_config: GKDConfig
    trl.trainer.gkd_trainer: GKDTrainer
    trl.trainer.iterative_sft_trainer: IterativeSFTTrainer
    trl.trainer.judges: >-
      BaseJudge BasePairwiseJudge BaseRankJudge HfPairwiseJudge OpenAIPairwiseJudge PairRMJudge
      RandomPairwiseJudge RandomRankJudge DEFAULT_PAIRWISE_SYSTEM_PROMPT
    trl.trainer.kto_config: KTOConfig
    trl.trainer.kto_trainer: KTOTrainer RUNNING_NAME
    trl.trainer.model_config: ModelConfig
    trl.trainer.nash_md_config: NashMDConfig
    trl.trainer.nash_md_trainer: NashMDTrainer
    trl.trainer.online_dpo_config: OnlineDPOConfig
    trl.trainer.online_dpo_trainer: OnlineDPOTrainer
    trl.trainer.orpo_config: ORPOConfig
    trl.trainer.orpo_trainer: ORPOTrainer
    trl.trainer.ppo_config: JSONDict PPOConfig
    trl.trainer.ppo_trainer: >-
      AdaptiveKLController FixedKLController MODEL_CARD_TEMPLATE PPOConfig PPODecorators PPOTrainer RunningMoments
      WANDB_PADDING clip_by_value convert_to_scalar entropy_from_logits flatten_dict logprobs_from_logits
      masked_mean masked_var masked_whiten set_seed stack_dicts stats_to_np BaseTrainer PreTrainedModelWrapper
      SUPPORTED_ARCHITECTURES create_reference_model unwrap_model_for_generation
    trl.trainer.ppov2_config: PPOv2Config
    trl.trainer.ppov2_trainer: INVALID_LOGPROB PPOv2Trainer PolicyAndValueWrapper
    trl.trainer.reward_config: RewardConfig
    trl.trainer.reward_trainer: RewardTrainer compute_accuracy
    trl.trainer.rloo_config: RLOOConfig
    trl.trainer.rloo_trainer: INVALID_LOGPROB RLOOTrainer
    trl.trainer.sft_config: SFTConfig
    trl.trainer.sft_trainer: SFTTrainer
    trl.trainer.training_configs: RewardConfig
    trl.trainer.utils: >-
      AdaptiveKLController ConstantLengthDataset DPODataCollatorWithPadding DataCollatorForChatML
      DataCollatorForCompletionOnlyLM FixedKLController OnPolicyConfig OnlineTrainerState PerPromptStatTracker
      RewardDataCollatorWithPadding RunningMoments SIMPLE_CHAT_TEMPLATE SIMPLE_SFT_CHAT_TEMPLATE
      add_bos_token_if_needed add_eos_token_if_needed batch_generation cap_exp compute_accuracy
      decode_and_strip_padding disable_dropout_in_model empty_cache exact_div first_true_indices forward generate
      get_exp_cap get_global_statistics get_kbit_device_map get_peft_config get_quantization_config get_reward
      neftune_post_forward_hook pad pad_to_length peft_module_casting_to_bf16 prepare_deepspeed print_rich_table
      trl_sanitze_kwargs_for_tagging truncate_response truncate_right PeftSavingCallback
    trl.trainer.xpo_config: XPOConfig
    trl.trainer.xpo_trainer: XPOTrainer
  lacks:
    PPOTrainer: >-
      from_pretrained generate_model_card _filter_kwargs _generate_batched _prepare_deepspeed
      _set_signature_columns_if_needed _show_tokens
    PreTrainedModelWrapper: >-
      add_and_load_reward_modeling_adapter policy_adapter_name rm_adapter_name supported_rm_modules
      supported_pretrained_model_architectures _get_checkpoint_from_hub _get_current_device _has_lm_head
      _split_kwargs
  advice:
    _generate_batched: Call or override generate, which takes a list of queries.
    PPOTrainer.(compare_step|push_to_hub_kwargs): Read current_step and config.push_to_hub_if_best_kwargs.
    PPOTrainer\.: Use the methods that sayso's docs/trl.md lists, which a subclass may also override.
    adapter|rm_modules: Pass reward_adapter to from_pretrained, and call compute_reward_score.
    Wrapper\.|LAYER_PATTERNS: Use from_pretrained and create_reference_model, which take any transformers model.
    BaseTrainer: Derive from PPOTrainer, or write a loss for sayso.Algorithm.
    (?i)environment|TextHistory: Give your tools to `sayso train tools` as env.kwargs.tools.
    (?i)ddpo|alignprop|auxiliary|randn|sd_(base|utils): sayso trains language models only, with `sayso train`. For diffusion models, use TRL itself.
    (?i)sft|CompletionOnly|ConstantLength|gkd|neftune: Use `sayso train` with algorithm.name=sft and data.path.
    (?i)rloo: Use `sayso train` with algorithm.name=rloo.
    (?i)ppov2|OnPolicy|OnlineTrainer: Use PPOTrainer, or `sayso train` with algorithm.name=ppo.
    (?i)reward|accuracy: Use `sayso train` with algorithm.name=reward_model, and its export as env.kwargs.reward.
    (?i)dpo|cpo|kto|bco|orpo|xpo|nash|FDiv|Geometric|preference: To learn from pairs, use `sayso train dpo` with data.path.
    (?i)judge: Give `sayso train` a function or a classifier as env.kwargs.reward.
    Callback: Pass a function to sayso.train as callback.
    (?i)chat|conversation|format|data_utils|extract_prompt: "`sayso train` reads conversations from data.path, and renders them with the tokenizer's own template."
    (?i)ModelConfig|peft|kbit|quantiz|Multitask: Pass peft_config or quantization_config to from_pretrained, or use model.lora and model.quantize in `sayso train`.
    commands|Parser|Arguments|verbose|JSONDict: Parse PPOConfig with tyro or HfArgumentParser, or give `sayso train` its settings as key=value.
    deepspeed|hooks|_param: Pass your DeepSpeed file to `sayso launch --config_file`.
    "": It is a helper that PPOTrainer does not need here. Use torch, trl.core or sayso.functional.

trlx:
  modules:
    trlx: train
    trlx.trlx: train
    trlx.data: BatchElement GeneralElement RLElement
    trlx.data.accelerate_base_datatypes: AccelerateRLBatchElement AccelerateRLElement PromptBatch PromptElement
    trlx.data.configs: ModelConfig OptimizerConfig SchedulerConfig TRLConfig TokenizerConfig TrainConfig merge
    trlx.data.default_configs: >-
      default_ilql_config default_nemo_1_3b_config default_nemo_20b_config default_nemo_2b_config
      default_ppo_config default_sft_config
    trlx.data.ilql_types: >-
      ILQLBatch ILQLElement ILQLSeq2SeqBatch ILQLSeq2SeqElement flatten_dataclass unflatten_dataclass
    trlx.data.method_configs: MethodConfig get_method register_method
    trlx.data.ppo_types: PPORLBatch PPORLElement
    trlx.logging: &logging >-
      CRITICAL DEBUG ERROR FATAL INFO NOTSET WARN WARNING EmptyTqdm MultiProcessAdapter add_handler
      disable_default_handler disable_progress_bar disable_propagation enable_default_handler
      enable_explicit_format enable_progress_bar enable_propagation get_log_levels_dict get_logger get_verbosity
      is_progress_bar_enabled log_levels remove_handler reset_format set_verbosity tqdm warning_advice
    trlx.models.modeling_base: PreTrainedModelWrapper
    trlx.models.modeling_ilql: >-
      AutoModelForCausalLMWithILQLHeads AutoModelForSeq2SeqLMWithILQLHeads CausalILQLOutput ILQLConfig ILQLHeads
      Seq2SeqILQLOutput batched_index_select topk_mask
    trlx.models.modeling_nemo_ilql: ILQLGPT ParallelILQLHeads
    trlx.models.modeling_nemo_ppo: PPOGPT
    trlx.models.modeling_nemo_sft: SFTGPT
    trlx.models.modeling_ppo: >-
      AdaptiveKLController AutoModelForCausalLMWithHydraValueHead AutoModelForCausalLMWithValueHead
      AutoModelForSeq2SeqLMWithHydraValueHead AutoModelForSeq2SeqLMWithValueHead BloomModelBranch
      CausalLMOutputWithValue FixedKLController GPTBigCodeModelBranch GPTModelBranch LlamaModelBranch ModelBranch
      OPTModelBranch PPOConfig Seq2SeqLMOutputWithValue T5Branch hf_get_branch_class make_value_branch
    trlx.orchestrator: Orchestrator register_orchestrator
    trlx.orchestrator.offline_orchestrator: OfflineOrchestrator
    trlx.orchestrator.ppo_orchestrator: PPOOrchestrator
    trlx.pipeline: BasePipeline BaseRolloutStore MiniBatchIterator register_datapipeline
    trlx.pipeline.offline_pipeline: >-
      DialogMessage DialogStore ILQLRolloutStorage ILQLSeq2SeqRolloutStorage PromptPipeline ilql_collate_fn
      ilql_seq2seq_collate_fn tokenize_dialogue
    trlx.pipeline.ppo_pipeline: PPORolloutStorage ppo_collate_fn
    trlx.ray_train.accelerate_trainer: AccelerateTrainer
    trlx.sweep: create_report get_param_space get_scheduler get_search_alg get_tune_config
    trlx.trainer: BaseRLTrainer register_trainer
    trlx.trainer.accelerate_base_trainer: AccelerateRLTrainer
    trlx.trainer.accelerate_ilql_trainer: AccelerateILQLTrainer make_experience
    trlx.trainer.accelerate_ppo_trainer: AcceleratePPOTrainer
    trlx.trainer.accelerate_rft_trainer: AccelerateRFTTrainer RFTConfig
    trlx.trainer.accelerate_sft_trainer: AccelerateSFTTrainer SFTConfig
    trlx.trainer.nemo_ilql_trainer: NeMoILQLTrainer megatron_trainer
    trlx.trainer.nemo_ppo_trainer: NeMoPPOTrainer
    trlx.trainer.nemo_sft_trainer: NeMoSFTTrainer
    trlx.trainer.nn.ppo_models: CausalLMHydraWithValueHead Seq2SeqLMHydraWithValueHead
    trlx.utils: >-
      Clock OptimizerName SchedulerName filter_non_scalars get_distributed_config get_git_tag get_optimizer_class
      get_scheduler_class infinite_dataloader is_peft_available print_rank_0 set_seed significant to_device
      tree_map
    trlx.utils.loading: get_orchestrator get_pipeline get_trainer
    trlx.utils.logging: *logging
    trlx.utils.modeling: >-
      RunningMoments findattr flatten_dict freeze_bottom_causal_layers freeze_bottom_seq2seq_layers gather_dict
      get_global_statistics get_tensor_stats hf_get_decoder hf_get_decoder_blocks hf_get_decoder_final_norm
      hf_get_hidden_size hf_get_lm_head hf_get_num_hidden_layers logprobs_of_labels make_head rgetattr rhasattr
      whiten MODIFIED_MODULES_DICT generate_layer_regex get_delta_model_class get_delta_modified_modules
      parse_delta_kwargs regex_for_range
  lacks:
    AcceleratePPOTrainer AccelerateILQLTrainer AccelerateSFTTrainer AccelerateRFTTrainer: >-
      add_eval_pipeline add_prompt_pipeline create_train_dataloader decode eval_dataloader eval_pipeline
      generate_experience_kwargs generate_kwargs get_arch intervals iter_count logit_mask loss make_experience
      make_experience_seq2seq max_length mb_size metric_fn nth_evaluation num_mb post_backward_callback
      post_epoch_callback prepare_learning push_to_store ref_model reward_fn running_moments setup_model
      setup_optimizer setup_rollout_logging setup_scheduler stop_sequences store total_steps train_dataloader
      epoch_count generate_sweep_kwarg generations_per_prompt mb_count mean_kl n_inner_epochs n_updates_per_batch
      prompt_dataloader prompt_iterator ref_mean ref_std sample train_mode _accumulate
    PPOConfig: get_advantages_and_returns loss
    ILQLConfig: heads loss
    PreTrainedModelWrapper: >-
      forward_hydra frozen_head get_compatible_forward_kwargs post_init push_to_hub
  advice:
    (?i)nemo: Use the Accelerate trainer of the same method. `sayso launch --config_file` shards a large model.
    sweep|ray_train: Call trlx.train or sayso.train once for each setting.
    (?i)orchestrator: trlx.train collects the rollouts itself. Give it reward_fn and prompts, or samples and rewards.
    delta|regex|MODIFIED: Set model.peft_config in the config.
    nn\.ppo_models: Use the AutoModel classes of trlx.models.modeling_ppo.
    logging: Use the standard library's logging.getLogger("trlx").
    Trainer\.(.*(pipeline|dataloader|_fn|kwargs|size|length|steps|sequences|mask)|num_mb)$: Give it to trlx.train, or read it from the trainer's config.
    Trainer\.(get_arch|setup_): Choose the model, the optimiser and the schedule in the config, or write a loop with sayso.load and lm.update.
    hydra|frozen_head|Branch|_branch|ref_model: The trainer keeps the reference itself. Elsewhere, use sayso.load(model).reference().
    Wrapper\.: Use from_pretrained, forward, generate and save_pretrained, or the transformers model in base_model.
    Trainer|Config\.|[mM]ethod$|MethodConfig|get_trainer|Controller|make_experience: >-
      trlx.train runs trlx's four methods as they are. For a loss or rollouts of your own, use sayso.Algorithm,
      which sayso's docs/algorithms.md describes.
    pipeline|trlx\.data\.(?!configs): Pass prompts, or samples and rewards, to trlx.train as lists.
    freeze_: Set model.num_layers_unfrozen in the config.
    merge: Use TRLConfig.evolve.
    modeling_(ppo|ilql): Load a model with one of the AutoModel classes of this module, and call it.
    "": It is a helper that trlx.train does not need here. Use torch or sayso.functional.
