"""For the shell scripts here: `compare.py make IMAGES COUNT`, `compare.py done STORE`, or `compare.py same A B`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from helpers import count_done_rows, make_collection, read_features_by_id

if __name__ == "__main__":
    action, path, *arguments = sys.argv[1:]
    if action == "make":
        make_collection(Path(path), images_per_class=int(arguments[0]) // 3, shape=(128, 128))
    elif action == "done":
        print(count_done_rows(path))
    else:
        actual, expected = read_features_by_id(path), read_features_by_id(arguments[0])
        assert actual
        assert actual == expected
        print(f"{len(actual)} rows are bit-identical to the local run's.")
