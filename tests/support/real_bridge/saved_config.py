"""A probe for `ask_bridge`: save the job's run_config.yaml, as Bridge does with a checkpoint."""


def save(config, request):
    config.to_yaml(request["run_config"])
