# A task's image with no Python, so the executor has to bring its own.
FROM python:3.12-slim
RUN rm -f /usr/local/bin/python* /opt/python/bin/python*
WORKDIR /app
