"""The limits on events that environments must keep to as well."""

MAX_GRADING_CHARACTERS = 65_536
# Rewards are summed in doubles, so larger ones could make a mean overflow.
MAX_REWARD = 1e100
