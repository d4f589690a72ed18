from environments.adapters.base import Adapter

ADAPTER = Adapter(
    name="open_reward_standard",
    environment="environments.adapters.open_reward_standard.adapter:OpenRewardStandard",
    judge="environment",
    protocol="Open Reward Standard",
    offer=("Servers", "An Open Reward Standard server"),
)
