apiVersion: v2
name: twinpool
description: Serves an LLM from a prefill pool and a decode pool, as a KubeRay RayJob
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
