"""OpenAI's API, with vLLM's additions. LMI, FastDeploy and `generate` rewrite their bodies into this one."""
