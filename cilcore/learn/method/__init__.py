"""The `Method` base class, the arguments of its hooks, replay, rebalancing and the exemplar memory."""
