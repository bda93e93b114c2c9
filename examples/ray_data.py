"""Generate for a JSON Lines corpus on several workers. Each row has a "text", and keeps its "id".

python examples/ray_data.py t5-small corpus.jsonl translated/ --prefix "translate English to German: "
"""

import argparse
from pathlib import Path

import ray

from seqdraft.serving import generate_dataset, private_ray

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("corpus", type=Path)
parser.add_argument("output", type=Path, help="A new folder for the output's JSON Lines files.")
parser.add_argument("--prefix", help="by default the bundle's")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--address", help="An existing Ray cluster, whose machines all see these paths.")
args = parser.parse_args()

with ray.init(args.address) if args.address else private_ray():
    rows = ray.data.read_json(str(args.corpus.resolve()))
    outputs = generate_dataset(rows, args.model, workers=args.workers, prefix=args.prefix)
    outputs.write_json(str(args.output.resolve()), force_ascii=False, mode=ray.data.SaveMode.ERROR)
