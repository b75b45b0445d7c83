"""Choose each fusion group's algorithm and schedule, by the cost model or from tuning records."""
