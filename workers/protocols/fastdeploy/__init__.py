"""Users' FastDeploy data processors, run around OpenAI's routes."""
