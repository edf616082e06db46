FROM default

RUN sudo apt-get update \
    && sudo DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends postgresql-17 \
    && sudo rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "psycopg[binary]==3.*"

ENV PATH=/usr/lib/postgresql/17/bin:$PATH PGDATA=/vercel/data PGHOST=localhost PGDATABASE=postgres
RUN initdb --auth=trust --set unix_socket_directories=/tmp

COPY app.py .
CMD ["python3", "app.py"]
