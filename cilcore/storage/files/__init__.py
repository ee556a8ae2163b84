"""The file store: the `--out` directory of `cil run`, which several processes may share."""
