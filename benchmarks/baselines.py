"""GLAM's baselines in a small room with one ball: python benchmarks/baselines.py [NAME]..."""

import contextlib
import sys
import tempfile

import sayso

LEVEL = "env.id=BabyAI-GoToRedBall-v0 env.kwargs.room_size=5 env.kwargs.num_dists=0"
HEAD, EMBEDDINGS = "policy.kind=action_head", "model.pretrained=embeddings"
BASELINES = {
    "random": "quickstart policy.kind=random updates=0",
    "bot": "quickstart policy.kind=bot updates=0",
    "zero-shot": "quickstart updates=0 policy.calibrate=false policy.normalise=sum prompt.template=glam",
    "drrn": "drrn updates=400 env.count=8 prompt.template=raw prompt.history=1 optimizer.lr=2e-3",
    "symbolic": "symbolic updates=25 env.count=16 algorithm.steps=20 algorithm.minibatch=80 "
    "algorithm.epochs=2 algorithm.whiten=true env.reward_scale=1 optimizer.lr=5e-4",
    "gflan": "quickstart updates=8 env.count=16",
    "aflan": f"quickstart updates=8 env.count=16 {HEAD}",
    "npae": f"quickstart updates=16 env.count=16 optimizer.lr=5e-5 {HEAD} {EMBEDDINGS}",
    "npa": f"quickstart updates=8 env.count=16 optimizer.lr=5e-5 {HEAD} model.pretrained=false",
    "npe": f"quickstart updates=14 env.count=16 optimizer.lr=1e-4 {EMBEDDINGS}",
    "cloning": "quickstart updates=4 env.count=16 algorithm.name=sft algorithm.minibatch=32",
}

for name in sys.argv[1:] or BASELINES:
    recipe, *settings = BASELINES[name].split()
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(sys.stderr):
        found = sayso.evaluate(sayso.train(recipe, LEVEL.split(), settings, output=run), episodes=200)
    low, high = found["return_interval"]
    print(
        f"| {name} | {found['success']:.2f} | {found['return']:.2f} ({low:.2f} to {high:.2f}) |", flush=True
    )
