apiVersion: v1
kind: Service
metadata:
  name: storefront
  namespace: shop
  annotations:
    service.beta.kubernetes.io/azure-dns-label-name: shop
spec:
  type: LoadBalancer
  loadBalancerClass: keelson.dev/azure
  selector:
    app: web
  ports:
  - port: 80
