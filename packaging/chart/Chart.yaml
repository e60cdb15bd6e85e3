apiVersion: v2
name: pgmemtrace
description: Records the memory of every PostgreSQL pod, and says why one was OOM-killed
version: 0.7.4
appVersion: 0.7.4
kubeVersion: ">= 1.30.0-0"
