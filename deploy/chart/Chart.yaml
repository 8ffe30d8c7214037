apiVersion: v2
name: doraserve
description: Many DoRA and LoRA adapters, served from one frozen model.
type: application
version: 0.1.0
appVersion: 0.1.0
# The preStop hook's sleep action is on by default from 1.30.
kubeVersion: ">=1.30.0-0"
