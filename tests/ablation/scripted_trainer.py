"""Stands in for `scatr.train` where only its process matters. It records its starts in the run folder.

Its scores are the seed plus a tenth of the dropout groups. `train.steps=13` fails, and `train.steps=14`
sends $STOP_SIGNAL to the grid and waits to be stopped, each on its first start alone.
"""

import json
import os
import signal
import sys
from pathlib import Path

import msgspec

folder = Path(next(word for word in sys.argv if word.startswith("--out=")).removeprefix("--out="))
settings = msgspec.toml.decode(Path(sys.argv[1]).read_bytes())["train"]
first_start = not folder.exists()
folder.mkdir(exist_ok=True)
with (folder / "starts").open("a") as file:
    print(os.environ["OMP_NUM_THREADS"], file=file)

names = "mean_ap amota fp fn ids newborn_confidence track_confidence track_query_recall"
score = settings["seed"] + settings["dropout_groups"] / 10
(folder / "metrics.json").write_text(json.dumps(dict.fromkeys(names.split(), score)))
if first_start and settings["steps"] == 13:
    sys.exit("error: the loss is not finite")
if first_start and settings["steps"] == 14:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getppid(), int(os.environ["STOP_SIGNAL"]))
    if signal.sigtimedwait([signal.SIGTERM], 30):
        (folder / "saved").touch()
    sys.exit("error: stopped")
