# Stand-ins for the official images, from Debian's packages, with the users, folders and volumes that those document.
FROM debootstrap AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends netbase python-is-python3 python3-dev python3-venv tzdata \
    && rm -rf /var/lib/apt/lists/*
# The builds trust the authorities that this host trusts, and take its CPU build of torch if it has one.
COPY host /host
ENV SSL_CERT_FILE=/host/authorities.pem PIP_CERT=/host/authorities.pem UV_FIND_LINKS=/host

FROM debootstrap AS postgres
RUN useradd --system --uid 999 --user-group --home-dir /var/lib/postgresql postgres \
    && mkdir -p /etc/postgresql-common/createcluster.d \
    && echo "create_main_cluster = false" >/etc/postgresql-common/createcluster.d/none.conf \
    && apt-get update \
    && apt-get install --yes --no-install-recommends postgresql-15 \
    && install --directory --owner postgres --group postgres --mode 1777 /var/lib/postgresql/data /run/postgresql
ENV PATH=$PATH:/usr/lib/postgresql/15/bin PGDATA=/var/lib/postgresql/data LANG=C.UTF-8
COPY start-postgres /usr/local/bin/
VOLUME /var/lib/postgresql/data
STOPSIGNAL SIGINT
EXPOSE 5432
ENTRYPOINT ["start-postgres"]

FROM debootstrap AS redis
RUN useradd --system --uid 999 --user-group redis \
    && apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && install --directory --owner redis --group redis /data
VOLUME /data
WORKDIR /data
EXPOSE 6379
