from segue.cli import main

# TensorRT-LLM's MPI children import this module again.
if __name__ == "__main__":
    main()
