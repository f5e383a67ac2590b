"""Computing a pipeline once: cache(), and the engines that run its tasks."""
