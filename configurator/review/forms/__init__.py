"""Jobs in YAML files and in other frameworks' terms, each translated into Megatron-LM's flags."""
