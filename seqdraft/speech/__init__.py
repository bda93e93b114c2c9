"""Speech to text: from a recording to windows of features, through the loop, to timed segments."""
