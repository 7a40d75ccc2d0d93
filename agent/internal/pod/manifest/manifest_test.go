package manifest

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/document"
)

const plain = `apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
  - name: c
    image: web:1
`

func hashes(t *testing.T, text string) string {
	t.Helper()
	parsed, err := Parse("p.yaml", []byte(text), InCluster)
	if err != nil {
		t.Fatal(err)
	}
	var all []string
	for _, pod := range parsed.Pods {
		_, hash, err := Bind(pod, "node1", podstate.FromFile)
		if err != nil {
			t.Fatal(err)
		}
		all = append(all, hash)
	}
	return strings.Join(all, " ")
}

// If this changes, an upgrade restarts every static pod.
const plainHash = "de4f0e33bd39aa39922cfdf280e49238"

func TestOnePodHoweverItIsSaved(t *testing.T) {
	const asJSON = `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "creationTimestamp": null},
	"spec": {"containers": [{"name": "c", "image": "web:1", "resources": {}}]}, "status": {}}`
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(plain, "\n", "\r\n"))
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"plain":                 plain,
		"CRLF":                  strings.ReplaceAll(plain, "\n", "\r\n"),
		"BOM":                   "\ufeff" + plain,
		"UTF-16":                utf16,
		"markers and comments":  "# heading\n---\n" + plain + "...\n---\n# nothing\n",
		"a default spelled out": plain + "  restartPolicy: Always\n",
		"JSON":                  asJSON,
		"a List":                `{"apiVersion": "v1", "kind": "List", "items": [` + asJSON + `]}`,
		"a PodList":             `{"apiVersion": "v1", "kind": "PodList", "items": [{"metadata": {"name": "web"}, "spec": {"containers": [{"name": "c", "image": "web:1"}]}}]}`,
	} {
		if got := hashes(t, text); got != plainHash {
			t.Errorf("%s: hash %s, want %s", name, got, plainHash)
		}
	}
	if got := hashes(t, plain+"---\n"+plain+"    args: [x]\n"); len(strings.Fields(got)) != 2 || strings.Count(got, plainHash) != 1 {
		t.Errorf("two documents that differ gave %s", got)
	}
}

func TestValuesReadAsKubectlReadsThem(t *testing.T) {
	parsed, err := Parse("p", []byte(plain+`    stdin: yes
    args: ["no", &a 0644x, *a, "1.10"]
  volumes: [{name: v, downwardAPI: {defaultMode: 0640}}]
`), InCluster)
	if err != nil {
		t.Fatal(err)
	}
	spec := parsed.Pods[0].Spec
	if got := fmt.Sprint(spec.Containers[0].Stdin, spec.Containers[0].Args, *spec.Volumes[0].DownwardAPI.DefaultMode); got != "true [no 0644x 0644x 1.10] 416" {
		t.Error(got)
	}
	parsed, err = Parse("p", []byte(`{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "m"}, "data": {"k": "\ud83d\ude00 \\ud83d \/"}}`), Standalone)
	if err != nil || parsed.ConfigMaps[0].Data["k"] != `😀 \ud83d /` {
		t.Errorf("JSON escapes gave %v, %v", parsed, err)
	}
}

func TestRefusalsNameFileLineAndField(t *testing.T) {
	for text, want := range map[string]string{
		"":                   "p.yaml: it is empty",
		plain + " bad: [":    "p.yaml:8: ",
		"- just\n- a list\n": "p.yaml:1: expected an object",
		strings.Replace(plain, "Pod", "Deployment", 1):                                                  `p.yaml:2: kind: "Deployment" of apiVersion "v1" cannot run`,
		strings.Replace(plain, "name: c", "name: C", 1):                                                 "p.yaml:7: spec.containers[0].name: Invalid value",
		plain + "    env: [{name: A, value: 1}]\n":                                                      "p.yaml:9: spec.containers[0].env[0].value: is a number",
		plain + "  hostAliases: [{ip: \"fe80::1%a\\nb\"}]\n":                                            "p.yaml:9: spec.hostAliases[0].ip: Invalid value",
		plain + "  dnsConfig: {nameservers: ['fe80::1%eth0']}\n":                                        "p.yaml:9: spec.dnsConfig.nameservers[0]: Invalid value",
		plain + "  dnsConfig: {options: [{name: a, value: \"1\\nb\"}]}\n":                               "p.yaml:9: spec.dnsConfig.options[0].value: Invalid value",
		plain + "  volumes:\n  - name: v\n    hostpath: {path: /data}\n":                                "p.yaml:11: spec.volumes[0].hostpath: Forbidden: unknown kind of volume",
		plain + "  volumes:\n  - name: v\n    hostPath:\n":                                              "p.yaml:11: spec.volumes[0].hostPath: Forbidden: it is empty",
		plain + "  volumes: [{name: v, projected: {sources: [{downwardapi: {}}]}}]\n":                   "unknown kind of volume",
		plain + "  volumes: [{name: v, hostPath: {path: ./site}}]\n":                                    "spec.volumes[0].hostPath.path: Invalid value: \"./site\": must be an absolute path",
		plain + "  volumes: [{name: v, emptyDir: {medium: HugePages-1e-999999999}}]\n":                  "has an exponent",
		plain + "    resources: {limits: {hugepages-1e999999999: 1}}\n":                                 "has an exponent",
		plain + "---\n" + strings.Replace(plain, "Pod", "Pdo", 1):                                       `p.yaml:11: kind: "Pdo"`,
		plain + "---\n" + strings.Replace(plain, "kind", "knid", 1):                                     `p.yaml:10: kind: ""`,
		"{apiVersion: v1, kind: Endpoints}":                                                             `p.yaml:1: kind: "Endpoints"`,
		"{apiVersion: v1, kind: PodList, itmes: []}":                                                    "p.yaml:1: items: must be a list",
		plain + "  restartPolicy: always\n":                                                             `p.yaml:9: spec.restartPolicy: Unsupported value: "always": supported values: "Always"`,
		plain + "    livenessProbe: {periodSeconds: 1}\n":                                               "p.yaml:9: spec.containers[0].livenessProbe: Required value: give exactly one",
		plain + "    volumeMounts: [{name: v, mountPath: /v}]\n":                                        "no such volume",
		plain + "    volumeMounts: [{name: v, mountPath: /v, subPath: ../x}]\n  volumes: [{name: v}]\n": "without '..'",
		plain + "    resources: {requests: {cpu: 2}, limits: {cpu: 1}}\n":                               "must not exceed the limit",
		plain + "    envFrom: [{secretRef: {name: s}}]\n":                                               "cannot refer to an API object",
		plain + "  hostAliases: [{ip: 192.0.2.1, hostnames: [\"a\\nb\"]}]\n":                            "spec.hostAliases[0].hostnames[0]",
		strings.Replace(plain, "name: web", "name: web\n  uid: ../../etc", 1):                           "p.yaml:5: metadata.uid",
	} {
		if _, err := Parse("p.yaml", []byte(text), InCluster); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%.200q)\n gave %v\n want %s", text, err, want)
		}
	}
	if _, err := Read("big", strings.NewReader(strings.Repeat("#", document.MaxSize+1))); err == nil || !strings.Contains(err.Error(), "larger than the limit of 4 MiB") {
		t.Errorf("an oversized file gave %v", err)
	}
}

func TestWhatWouldBeSkippedIsAnErrorWithNoClusterAndAWarningInOne(t *testing.T) {
	for text, want := range map[string]string{
		"    comand: [sh]\n": "p.yaml:9: spec.containers[0].comand: unknown field",
		"    image: web:2\n": "p.yaml:9: spec.containers[0].image: is given twice",
		"    securityContext: {capabilities: {drop: [NETRAW]}}\n": "p.yaml:9: spec.containers[0].securityContext.capabilities.drop[0]: Invalid value",
	} {
		data := []byte(plain + text)
		if _, err := Parse("p.yaml", data, Standalone); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("with no cluster, %q gave %v", text, err)
		}
		if parsed, err := Parse("p.yaml", data, InCluster); err != nil || len(parsed.Warnings) != 1 || !strings.HasPrefix(parsed.Warnings[0], want) {
			t.Errorf("in a cluster, %q gave %+v, %v", text, parsed, err)
		}
		if parsed, err := ParseAccepted("p.yaml", data, Standalone); err != nil || len(parsed.Pods) != 1 {
			t.Errorf("once accepted, %q gave %+v, %v", text, parsed, err)
		}
	}
}

func TestAMistypedWorkloadIsAnErrorSinceSkippingItWouldStopIt(t *testing.T) {
	const template = "spec: {template: {spec: {containers: []}}}"
	for _, mistyped := range []string{
		"apiVersion: apps/v1, kind: StatefullSet, " + template,
		"apiVersion: apps/v1, Kind: StatefulSet, " + template,
		"apiVersion: apps.v1, kind: StatefulSet, " + template,
		"apiVersion: apps.k8s.io/v1, kind: Deployment, " + template,
		"apiVersion: batch/v1, kind: CronJobs, spec: {jobTemplate: {}}",
		"apiVersion: v1, kind: Servise, spec: {ports: []}",
		"apiVersion: v1, kind: PVC, spec: {accessModes: []}",
	} {
		data := []byte(plain + "---\n{" + mistyped + "}")
		if _, err := Parse("p.yaml", data, Standalone); err == nil || !strings.HasPrefix(err.Error(), "p.yaml:10: kind: ") {
			t.Errorf("%s gave %v", mistyped, err)
		}
		if parsed, err := ParseAccepted("p.yaml", data, Standalone); err != nil || len(parsed.Pods) != 1 {
			t.Errorf("once accepted, %s gave %+v, %v", mistyped, parsed, err)
		}
	}
}

func TestAPodRunsBesideDocumentsThatCannot(t *testing.T) {
	parsed, err := Parse("p.yaml", []byte(plain+"---\n{apiVersion: v1, kind: Endpoints}\n---\n{metadata: {}, spec: {}}"), Standalone)
	if err != nil || len(parsed.Pods) != 1 || len(parsed.Warnings) != 2 || !strings.HasPrefix(parsed.Warnings[0], `p.yaml:10: kind: "Endpoints"`) {
		t.Errorf("got %+v, %v", parsed, err)
	}
}

func TestAPodGetsWhatWasWrittenUnderTheHashOfRelease01(t *testing.T) {
	const text = plain + `    securityContext: {capabilities: {add: [cap_net_admin], drop: [CAP_NET_RAW, MKNOD]}}
    args:
    - >
      if x; then
        y
      fi
`
	parsed, err := Parse("p.yaml", []byte(text), Standalone)
	if err != nil {
		t.Fatal(err)
	}
	pod, hash, err := Bind(parsed.Pods[0], "node1", podstate.FromFile)
	if err != nil || hash != "f140e6d6b7a6c0c6676bc0b28949d201" {
		t.Fatalf("hash %s, %v", hash, err)
	}
	c := pod.Spec.Containers[0]
	if got := fmt.Sprintf("%v %q", *c.SecurityContext.Capabilities, c.Args); got != `{[NET_ADMIN] [NET_RAW MKNOD]} ["if x; then\n  y\nfi\n"]` {
		t.Error(got)
	}
}

func TestASecretKeepsItsBytes(t *testing.T) {
	const head = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\n"
	parsed, err := Parse("s", []byte(head+"data: {a: /wA=}\nstringData:\n  b: >\n    one\n      two\n"), Standalone)
	if err != nil || fmt.Sprintf("%q", parsed.Secrets[0].Data) != `map["a":"\xff\x00" "b":"one\n  two\n"]` {
		t.Errorf("got %+v, %v", parsed, err)
	}
	if _, err := Parse("s", []byte(head+"data:\n  a: eA==\n  tls.key: x!\n"), Standalone); err == nil || !strings.HasPrefix(err.Error(), "s:6: data[tls.key]: is not base64") {
		t.Errorf("bad base64 gave %v", err)
	}
}

func TestSecrets(t *testing.T) {
	const head = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\n"
	parsed, err := Parse("s", []byte(head+"data: {a: eA==}\nstringData: {b: z}"), Standalone)
	if err != nil || fmt.Sprintf("%s", parsed.Secrets[0].Data) != "map[a:x b:z]" || parsed.Secrets[0].Namespace != "default" {
		t.Errorf("got %+v, %v", parsed, err)
	}
	if parsed, err := Parse("s", []byte(head), InCluster); err != nil || len(parsed.Secrets) != 0 || len(parsed.Warnings) != 1 {
		t.Errorf("in a cluster: %+v, %v", parsed, err)
	}
	for _, bad := range []string{"data: {a: hunter2!}", "stringData: {a: 2222222}", "stringData: {a: *hunter2}", "stringData: {a: !!int hunter2}",
		"stringData: {a: !!binary /w==}"} {
		if _, err := Parse("s", []byte(head+bad), Standalone); err == nil || strings.Contains(err.Error(), "hunter2") || strings.Contains(err.Error(), "2222") {
			t.Errorf("%s gave %v", bad, err)
		}
	}
}

func TestPullPolicyDefault(t *testing.T) {
	for image, want := range map[string]v1.PullPolicy{
		"web": v1.PullAlways, "web:latest": v1.PullAlways, "host:5000/web": v1.PullAlways,
		"web:1": v1.PullIfNotPresent, "web@sha256:00": v1.PullIfNotPresent,
	} {
		if got := pullPolicy(image); got != want {
			t.Errorf("%s: %s, want %s", image, got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(plain))
	f.Add([]byte(plain + "    ports: [&p {containerPort: 80}, {<<: *p}]\n    lifecycle: {preStop: {sleep: {seconds: 1}}}\n  volumes: [{name: v, projected: {sources: [{}]}}]"))
	f.Fuzz(func(t *testing.T, data []byte) {
		parsed, err := Parse("f", data, Standalone)
		if err != nil {
			if !strings.HasPrefix(err.Error(), "f:") {
				t.Errorf("the error does not name the file: %v", err)
			}
			return
		}
		for _, pod := range parsed.Pods {
			if strings.ContainsAny(pod.Namespace+pod.Name+string(pod.UID), "/_\x00") || len(pod.Spec.Containers) == 0 {
				t.Errorf("accepted %+v", pod)
			}
		}
	})
}

func TestABlankVolumeSourceDoesNotBecomeAnEmptyDir(t *testing.T) {
	for _, text := range []string{
		`{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: SPEC}`,
		`{apiVersion: batch/v1, kind: Job, metadata: {name: a}, spec: {template: {spec: SPEC}}}`,
		`{apiVersion: batch/v1, kind: CronJob, metadata: {name: a}, spec: {schedule: "0 3 * * *", jobTemplate: {spec: {template: {spec: SPEC}}}}}`,
	} {
		for source, refused := range map[string]bool{"hostPath": true, "persistentVolumeClaim": true, "emptyDir": false} {
			spec := `{restartPolicy: Never, containers: [{name: c, image: i}], volumes: [{name: data, ` + source + `: null}]}`
			_, err := Parse("a.yaml", []byte(strings.Replace(text, "SPEC", spec, 1)), Standalone)
			if (err != nil) != refused || refused && !strings.Contains(err.Error(), "it is empty") {
				t.Errorf("a blank %s in %s gave %v", source, text, err)
			}
		}
	}
}
