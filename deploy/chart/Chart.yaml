apiVersion: v2
name: gradsight
description: Saliency maps for image models, and measures of whether to trust them.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
