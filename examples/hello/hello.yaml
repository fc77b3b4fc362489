# A set for `keelson apply hello -f examples/hello`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: hello
data:
  index.html: Hello
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  selector:
    matchLabels: {app: hello}
  template:
    metadata:
      labels: {app: hello}
    spec:
      containers:
      - name: web
        image: nginx:1.29
        volumeMounts:
        - {name: page, mountPath: /usr/share/nginx/html}
      volumes:
      - name: page
        configMap: {name: hello}
