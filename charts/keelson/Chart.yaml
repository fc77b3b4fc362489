apiVersion: v2
name: keelson
description: Keeps applications serving while the cluster changes under them
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
