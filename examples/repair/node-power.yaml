# One for each node, named after it. First store the account of its management controller:
#   kubectl -n keelson-power create secret generic bmc --from-literal=username=NAME --from-file=password=FILE
apiVersion: keelson.dev/v1alpha1
kind: NodePower
metadata:
  name: node-1
spec:
  redfish:
    url: https://bmc-1.example.com
    credentialsSecret: bmc
    # Or caBundle, if an authority of yours has signed its certificate.
    certificateSha256: "0000000000000000000000000000000000000000000000000000000000000000"
