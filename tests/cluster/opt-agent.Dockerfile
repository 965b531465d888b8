# An agent that lies wholly under /opt/agent, with its Python.
FROM python:3.12-slim
RUN mkdir /opt/agent && prefix=$(python -c 'import sys; print(sys.prefix)') \
    && cp -aL "$prefix/bin" /opt/agent/ && mkdir /opt/agent/lib && cp -a "$prefix"/lib/python3.12 "$prefix"/lib/lib*.so* /opt/agent/lib/ \
    && printf 'import os\ndef run(task):\n    open("answer.txt", "w").write("42")\n    return f"{os.getcwd()} {os.getuid()}"\n' > /opt/agent/agent.py
