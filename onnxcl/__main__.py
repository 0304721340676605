"""`python -m onnxcl`."""

from onnxcl.cli import main

if __name__ == "__main__":
    main()
