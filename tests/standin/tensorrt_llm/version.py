import os


def release():
    return os.environ.get("STANDIN_VERSION", "1.3.0rc29")


def is_1_2():
    return release().startswith("1.2.")
