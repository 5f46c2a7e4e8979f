from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
