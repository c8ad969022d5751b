"""GLAM's baselines in a small room with one ball: python benchmarks/baselines.py [NAME]..."""

import contextlib
import sys
import tempfile

import sayso

LEVEL = "env.id=BabyAI-GoToRedBall-v0 env.kwargs.room_size=5 env.kwargs.num_dists=0"
SHORT = "updates=8 env.count=16"
HEAD, UNPRETRAINED = "policy.kind=action_head", "optimizer.lr=5e-5"
BASELINES = {
    "random": "quickstart policy.kind=random updates=0",
    "bot": "quickstart policy.kind=bot updates=0",
    "zero-shot": "quickstart updates=0 policy.calibrate=false policy.normalise=sum prompt.template=glam",
    "drrn": "drrn updates=200 prompt.template=plain prompt.history=1 optimizer.lr=1e-3",
    "symbolic": "symbolic updates=12 env.count=16 algorithm.steps=20 algorithm.minibatch=80",
    "gflan": f"quickstart {SHORT}",
    "aflan": f"quickstart {SHORT} {HEAD}",
    "npae": f"quickstart {SHORT} {HEAD} {UNPRETRAINED} model.pretrained=embeddings",
    "npa": f"quickstart {SHORT} {HEAD} {UNPRETRAINED} model.pretrained=false",
    "npe": f"quickstart {SHORT} {UNPRETRAINED} model.pretrained=embeddings",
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
