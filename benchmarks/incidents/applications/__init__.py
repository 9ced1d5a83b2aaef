"""Incidents in applications that run under uvicorn, gunicorn and Celery."""
