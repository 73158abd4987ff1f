"""Ray and MLflow. They are imported by `open_ray_session` and `load_mlflow`, with their telemetry off."""
