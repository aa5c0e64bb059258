"""The `pointserve` command. Each command imports its dependencies when it runs, so that `--help` starts quickly."""


def get_version() -> str:
    from importlib import metadata

    return metadata.version("pointserve")
