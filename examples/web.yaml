# A web server with probes and a volume. Edit this file while `make run` is up,
# and the pod is replaced; remove it, and the pod stops.
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
  - name: web
    image: localhost/deckhand/web:1 # made from web/ by make
    imagePullPolicy: Never
    args: [-greeting, Hello from Deckhand]
    env:
    - name: POD_IP
      valueFrom: {fieldRef: {fieldPath: status.podIP}}
    ports:
    - {name: http, containerPort: 8080}
    readinessProbe:
      httpGet: {port: http, path: /healthz}
    livenessProbe:
      httpGet: {port: http, path: /healthz}
    resources:
      requests: {cpu: 10m, memory: 16Mi}
      limits: {memory: 64Mi}
    securityContext:
      runAsNonRoot: true
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
    volumeMounts:
    - {name: data, mountPath: /data}
  volumes:
  - name: data
    emptyDir: {}
