# kubectl -n keelson-system create secret generic azure-config --from-file=azure.json
apiVersion: keelson.dev/v1alpha1
kind: CloudProvider
metadata:
  name: azure
spec:
  azure:
    configSecret: azure-config
