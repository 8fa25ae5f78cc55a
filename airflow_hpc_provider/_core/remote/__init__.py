"""Files that run on the cluster. They are sent with each stage, and need only bash or Python 3.6."""
