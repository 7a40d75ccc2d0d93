package lab

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
)

// Manifests is the agent's folder of static pods.
const Manifests = "/run/manifests"

const agentConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: ` + Manifests + `
readOnlyPort: 10255
resolvConf: ""
failCgroupV1: false
failSwapOn: false
`

func (l *Lab) startAgent(options Options) {
	argv := []string{cmp.Or(options.Agent, filepath.Join(l.programs, "deckhand")), "--config=/run/agent.yaml", "--node-ip=" + NodeIP}
	access := "authentication: {webhook: {enabled: false}}\nauthorization: {mode: AlwaysAllow}\n"
	if options.Cluster {
		argv = append(argv, "--kubeconfig="+credentials+"/kubelet.conf")
		access = "authentication: {x509: {clientCAFile: " + pki + "/ca.crt}}\n"
	}
	l.must(os.Mkdir(Manifests, 0o750))
	config := agentConfig + access + options.Config
	if !strings.Contains(config, "evictionHard:") { // The default wants 15% of the host's disk to be free.
		config += "\nevictionHard: {memory.available: 100Mi, nodefs.available: 1%}\n"
	}
	l.Write("/run/agent.yaml", config)
	l.Agent = l.Spawn(argv...)
	l.Until("the agent's health", l.Healthy)
	if options.Cluster {
		l.UntilSucceeds("kubectl", "wait", "--for=condition=Ready", "node/"+NodeName)
	}
}

// Get returns the body of a page, and an error unless its status is 200.
func (l *Lab) Get(url string) ([]byte, error) {
	answer, err := (&http.Client{Timeout: 10 * time.Second}).Get(url)
	if err != nil {
		return nil, err
	}
	defer func() { _ = answer.Body.Close() }()
	body, err := io.ReadAll(answer.Body)
	if answer.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, answer.Status, body)
	}
	return body, err
}

// Healthy reports whether the agent's /healthz says so.
func (l *Lab) Healthy() bool {
	_, err := l.Get("http://127.0.0.1:10248/healthz")
	return err == nil
}

// Static writes NAME.yaml into the manifest folder.
func (l *Lab) Static(name, manifest string) {
	l.t.Helper()
	l.Write(Manifests+"/"+name+".yaml", manifest)
}

// Pods returns the pods that the agent reports, or none if it does not answer.
func (l *Lab) Pods() []v1.Pod {
	l.t.Helper()
	body, err := l.Get("http://127.0.0.1:10255/pods")
	if err != nil {
		return nil
	}
	var list v1.PodList
	l.must(json.Unmarshal(body, &list))
	return list.Items
}

// Pod returns a pod as the agent reports it, or nil. A static pod goes by the name in its manifest.
func (l *Lab) Pod(name string) *v1.Pod {
	l.t.Helper()
	for _, pod := range l.Pods() {
		if pod.Name == name || pod.Name == name+"-"+NodeName {
			return &pod
		}
	}
	return nil
}

// Await returns a pod once a condition, which what describes, holds for it.
func (l *Lab) Await(name, what string, holds func(*v1.Pod) bool) (pod *v1.Pod) {
	l.t.Helper()
	l.Until("pod "+name+": "+what, func() bool {
		pod = l.Pod(name)
		return pod != nil && holds(pod)
	})
	return pod
}

// Ready returns a pod once it is ready.
func (l *Lab) Ready(name string) *v1.Pod {
	l.t.Helper()
	return l.Await(name, "ready", func(pod *v1.Pod) bool {
		for _, c := range pod.Status.Conditions {
			if c.Type == v1.PodReady {
				return c.Status == v1.ConditionTrue
			}
		}
		return false
	})
}

// Exec runs a shell script in a pod's first container, through the runtime and not the agent.
func (l *Lab) Exec(pod *v1.Pod, script string) string {
	l.t.Helper()
	id := strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
	return l.Do("ctr", "--namespace=k8s.io", "tasks", "exec", "--exec-id="+rand.Text(), id, "sh", "-c", script)
}

// Gone waits until a pod's folder has been removed, and with it all mounts there.
func (l *Lab) Gone(pod *v1.Pod) {
	l.t.Helper()
	l.Until("the removal of pod "+pod.Name, func() bool {
		_, err := os.Lstat(RootDir + "/pods/" + string(pod.UID))
		return os.IsNotExist(err)
	})
}
