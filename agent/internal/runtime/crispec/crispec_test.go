package crispec

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"

	"deckhand/agent/internal/podstate"
)

func podFrom(t *testing.T, spec string) *v1.Pod {
	t.Helper()
	pod := &v1.Pod{}
	pod.Namespace = "shop"
	pod.Name = "web"
	pod.UID = "uid"
	if err := yaml.UnmarshalStrict([]byte(spec), &pod.Spec); err != nil {
		t.Fatal(err)
	}
	return pod
}

var node = &Node{ClusterDNS: []string{"10.96.0.10"}, ClusterDomain: "cluster.local", SeccompDir: "/seccomp"}

func TestDNS(t *testing.T) {
	const file = "# note\r\nnameserver 192.0.2.1\r\nsearch old\nsearch corp. lab\noptions timeout:2 rotate\n"
	for spec, want := range map[string]string{
		"dnsPolicy: ClusterFirst":                                                                         "[10.96.0.10] [shop.svc.cluster.local svc.cluster.local cluster.local corp lab] [ndots:5] 0",
		"{dnsPolicy: ClusterFirst, hostNetwork: true}":                                                    "[192.0.2.1] [corp lab] [timeout:2 rotate] 0",
		"{dnsPolicy: None, dnsConfig: {nameservers: ['::1']}}":                                            "[::1] [] [] 0",
		"{dnsPolicy: Default, dnsConfig: {searches: [lab, own], options: [{name: timeout, value: '7'}]}}": "[192.0.2.1] [corp lab own] [rotate timeout:7] 0",
		"{dnsPolicy: Default, dnsConfig: {nameservers: [192.0.2.2, 192.0.2.3, 192.0.2.4]}}":               "[192.0.2.1 192.0.2.2 192.0.2.3] [corp lab] [timeout:2 rotate] 1",
	} {
		dns, warnings := node.dns(Pod{Pod: podFrom(t, spec), ResolvConf: []byte(file)})
		if got := fmt.Sprint(dns.GetServers(), dns.GetSearches(), dns.GetOptions(), len(warnings)); got != want {
			t.Errorf("%s\n got %s\nwant %s", spec, got, want)
		}
	}
}

func TestHostnames(t *testing.T) {
	for spec, want := range map[string]string{
		"{}":                             "web; web",
		"{hostname: db, subdomain: sub}": "db; db.sub.shop.svc.cluster.local\tdb",
		"{subdomain: sub, setHostnameAsFQDN: true}":  "web.sub.shop.svc.cluster.local; web.sub.shop.svc.cluster.local\tweb",
		"{subdomain: sub, hostnameOverride: a.test}": "a.test; a.test",
	} {
		pod := podFrom(t, spec)
		name, err := node.kernelHostname(pod)
		_, line, _ := strings.Cut(string(node.Hosts(pod, []string{"10.0.0.2"}, nil)), "10.0.0.2\t")
		if got := name + "; " + strings.TrimSpace(line); err != nil || got != want {
			t.Errorf("%s: %q, %v; want %q", spec, got, err, want)
		}
	}
	if _, err := node.kernelHostname(podFrom(t, "{setHostnameAsFQDN: true, subdomain: "+strings.Repeat("s", 50)+"}")); err == nil ||
		!strings.HasPrefix(err.Error(), "failed to construct FQDN from pod hostname and cluster domain, FQDN ") {
		t.Errorf("a name too long for the kernel gave %v", err)
	}
}

func TestEnv(t *testing.T) {
	absent := apierrors.NewNotFound(v1.Resource("objects"), "none")
	service := &v1.Service{Spec: v1.ServiceSpec{ClusterIP: "fd00::9", Ports: []v1.ServicePort{{Port: 53, Protocol: v1.ProtocolUDP}}}}
	service.Name = "my-dns"
	sources := EnvSources{
		Services: []*v1.Service{service},
		ConfigMap: func(name string) (*v1.ConfigMap, error) {
			if name == "forbidden" {
				return nil, apierrors.NewForbidden(v1.Resource("configmaps"), name, absent)
			}
			return &v1.ConfigMap{Data: map[string]string{"A": "$(raw)", "NUL": "hunter\x002"}}, nil
		},
		Secret: func(string) (*v1.Secret, error) { return nil, absent },
		File: func(string, string) ([]byte, error) {
			return []byte("# note\r\n\r\nK='a=b\r\nc' # why\r\nK=later\r\n"), nil
		},
	}
	for container, want := range map[string]string{
		"env: [{name: B, value: b}, {name: X, value: '$(B)$(C)'}, {name: C, value: c}]":                 "b$(C)",
		"env: [{name: X, value: '$(MY_DNS_PORT)'}]":                                                     "udp://[fd00::9]:53",
		"env: [{name: X, valueFrom: {configMapKeyRef: {name: m, key: A}}}]":                             "$(raw)",
		"env: [{name: X, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]":                           "web",
		"env: [{name: X, valueFrom: {fileKeyRef: {volumeName: v, path: p, key: K}}}]":                   "a=b\nc",
		"env: [{name: X, value: kept}, {name: X, valueFrom: {secretKeyRef: {key: k, optional: true}}}]": "kept",
		"env: [{name: X, valueFrom: {configMapKeyRef: {name: m, key: B}}}]":                             "error: variable X: couldn't find key B in ConfigMap shop/m",
		"envFrom: [{configMapRef: {name: forbidden, optional: true}}]":                                  `error: configmaps "forbidden" is forbidden: objects "none" not found`,
		"envFrom: [{configMapRef: {name: m}}]":                                                          "error: variable NUL holds a NUL byte, which no environment can; mount it as a file instead",
	} {
		sources.Pod = podFrom(t, "containers: [{name: c, "+container+"}]")
		env, err := sources.Resolve(&sources.Pod.Spec.Containers[0])
		got := fmt.Sprint("error: ", err)
		if err == nil {
			got, _ = env.Lookup("X")
		}
		if got != want {
			t.Errorf("%s\n got %q\nwant %q", container, got, want)
		}
	}
}

func configure(t *testing.T, spec string, image *cri.Image) (*cri.ContainerConfig, error) {
	t.Helper()
	pod := podFrom(t, spec)
	c, _ := podstate.ContainerNamed(pod, "c")
	return node.Container(Pod{Pod: pod}, Container{Container: c, Image: image, Env: &Env{}})
}

func TestRunAsNonRoot(t *testing.T) {
	for _, tc := range []struct {
		own     string
		image   *cri.Image
		allowed bool
	}{
		{"{}", &cri.Image{}, false},
		{"{}", &cri.Image{Username: "app"}, false},
		{"{}", &cri.Image{Uid: &cri.Int64Value{Value: 1 << 32}}, false},
		{"{}", &cri.Image{Uid: &cri.Int64Value{Value: 7}}, true},
		{"{runAsUser: 0}", &cri.Image{Uid: &cri.Int64Value{Value: 7}}, false},
		{"{runAsUser: 7}", &cri.Image{Username: "root"}, true},
		{"{runAsNonRoot: false}", &cri.Image{}, true},
	} {
		_, err := configure(t, "{securityContext: {runAsNonRoot: true}, containers: [{name: c, securityContext: "+tc.own+"}]}", tc.image)
		if (err == nil) != tc.allowed {
			t.Errorf("%s with image %v: %v", tc.own, tc.image, err)
		}
	}
}

func TestAContainersSecurityBeatsItsPods(t *testing.T) {
	config, err := configure(t, `
securityContext: {runAsUser: 1, runAsGroup: 2, fsGroup: 3, seccompProfile: {type: RuntimeDefault}, appArmorProfile: {type: Unconfined}}
containers:
- name: c
  lifecycle: {stopSignal: SIGRTMIN+1}
  securityContext: {runAsUser: 9, allowPrivilegeEscalation: false, procMount: Unmasked, seccompProfile: {type: Localhost, localhostProfile: a/b}}`, &cri.Image{})
	if err != nil {
		t.Fatal(err)
	}
	s := config.GetLinux().GetSecurityContext()
	got := fmt.Sprintln(s.GetRunAsUser().GetValue(), s.GetRunAsGroup().GetValue(), s.GetSupplementalGroups(), s.GetNoNewPrivs(), s.GetMaskedPaths(),
		s.GetSeccomp().GetLocalhostRef(), s.GetApparmor().GetProfileType(), config.GetStopSignal())
	if want := "9 2 [3] true [] /seccomp/a/b Unconfined SIGNAL_SIGRTMINPLUS1\n"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestAnUnknownPodIsRecoveredFromItsAnnotations(t *testing.T) {
	config, err := configure(t, `{terminationGracePeriodSeconds: 7, containers: [{name: c, ports: [{containerPort: 80, hostPort: 81}],
		lifecycle: {preStop: {exec: {command: [drain]}}}}]}`, &cri.Image{})
	if err != nil {
		t.Fatal(err)
	}
	pod := &v1.Pod{}
	Recover(pod, &podstate.Observation{Instances: []podstate.Instance{{Name: "c", Annotations: config.GetAnnotations()}, {Name: "c"}}})
	c := pod.Spec.Containers[0]
	if got := fmt.Sprint(len(pod.Spec.Containers), podstate.GracePeriod(pod), c.Ports[0].HostPort, c.Lifecycle.PreStop.Exec.Command); got != "1 7s 81 [drain]" {
		t.Error(got)
	}
}

func TestSandboxSeccomp(t *testing.T) {
	for name, tc := range map[string]struct {
		node   Node
		narrow bool
		want   cri.SecurityProfile_ProfileType
	}{
		"the narrow profile first":    {Node{SandboxProfile: "/p"}, true, cri.SecurityProfile_Localhost},
		"the runtime's after a fault": {Node{SandboxProfile: "/p"}, false, cri.SecurityProfile_RuntimeDefault},
		"the runtime's with no file":  {Node{}, true, cri.SecurityProfile_RuntimeDefault},
		"none if so told":             {Node{SandboxProfile: "/p", UnconfinedSandboxes: true}, true, cri.SecurityProfile_Unconfined},
	} {
		if got := tc.node.sandboxSecurity(Pod{Pod: &v1.Pod{}, NarrowSeccomp: tc.narrow}).GetSeccomp(); got.GetProfileType() != tc.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestADNSOptionOrAnAliasBeginsNoLine(t *testing.T) {
	pod := podFrom(t, `{dnsPolicy: None, dnsConfig: {options: [{name: "a\nnameserver 192.0.2.9"}, {name: ndots, value: "2\n"}]},
		hostAliases: [{ip: "fe80::1%a\n192.0.2.9", hostnames: ["b\n192.0.2.9 c"]}]}`)
	dns, _ := node.dns(Pod{Pod: pod})
	if got := fmt.Sprintf("%q", dns.GetOptions()); got != `["a" "nameserver" "192.0.2.9" "ndots:2"]` {
		t.Errorf("options: %s", got)
	}
	if hosts := string(node.Hosts(pod, nil, nil)); strings.Contains(hosts, "\n192.0.2.9") {
		t.Errorf("hosts:\n%s", hosts)
	}
}

func TestVariablesAndArgumentsAreBounded(t *testing.T) {
	large := strings.Repeat("x", 1<<20)
	doubling := []v1.EnvVar{{Name: "A", Value: "x"}}
	for range 64 {
		doubling = append(doubling, v1.EnvVar{Name: "A", Value: "$(A)$(A)"})
	}
	var manyFiles []v1.EnvVar
	for i := range 100 {
		manyFiles = append(manyFiles, v1.EnvVar{ValueFrom: &v1.EnvVarSource{FileKeyRef: &v1.FileKeySelector{Path: fmt.Sprint(i), Optional: new(true)}}})
	}
	sources := EnvSources{
		Pod:       &v1.Pod{},
		ConfigMap: func(string) (*v1.ConfigMap, error) { return &v1.ConfigMap{Data: map[string]string{"A": large}}, nil },
		File:      func(_, _ string) ([]byte, error) { return []byte("#" + large), nil },
	}
	from := []v1.EnvFromSource{{ConfigMapRef: &v1.ConfigMapEnvSource{}}}
	for want, c := range map[string]v1.Container{
		"<nil>":                              {EnvFrom: from, Args: []string{"$(A)"}},
		"variable A: the container's":        {Env: doubling},
		"envFrom: the container's":           {EnvFrom: slices.Repeat(from, 1000)},
		"command and args: the container's":  {EnvFrom: from, Args: slices.Repeat([]string{"$(A)"}, 1000)},
		"variables pass 16 MiB; use fewer o": {Env: manyFiles},
	} {
		env, err := sources.Resolve(&c)
		if err == nil {
			_, err = node.Container(Pod{Pod: sources.Pod}, Container{Container: podstate.Container{Container: &c}, Env: env})
		}
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestAContainersVariablesComeFromOneVersionOfAnObject(t *testing.T) {
	pod := podFrom(t, `containers: [{name: c, envFrom: [{secretRef: {name: o}, prefix: S}, {configMapRef: {name: o}, prefix: C}], env: [
		{name: S2, valueFrom: {secretKeyRef: {name: o, key: K}}}, {name: C2, valueFrom: {configMapKeyRef: {name: o, key: K}}}]}]`)
	version := 0
	next := func() string { version++; return fmt.Sprint(version) }
	env, err := EnvSources{
		Pod:       pod,
		Secret:    func(string) (*v1.Secret, error) { return &v1.Secret{Data: map[string][]byte{"K": []byte(next())}}, nil },
		ConfigMap: func(string) (*v1.ConfigMap, error) { return &v1.ConfigMap{Data: map[string]string{"K": next()}}, nil },
	}.Resolve(&pod.Spec.Containers[0])
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"SK": "1", "S2": "1", "CK": "2", "C2": "2"} {
		if got, _ := env.Lookup(name); got != want {
			t.Errorf("%s is from version %q, want %s", name, got, want)
		}
	}
}

func TestArgumentsSeeADevicePluginsVariablesUnlessTheContainerHasItsOwn(t *testing.T) {
	pod := podFrom(t, "containers: [{name: c, env: [{name: B, value: own}], command: [run], args: ['$(A) $(B)']}]")
	c, _ := podstate.ContainerNamed(pod, "c")
	env, err := EnvSources{Pod: pod}.Resolve(c.Container)
	if err != nil {
		t.Fatal(err)
	}
	env.FromDevices = map[string]string{"A": "gpu0", "B": "plugin's"}
	config, err := node.Container(Pod{Pod: pod}, Container{Container: c, Env: env})
	if got := fmt.Sprint(config.GetCommand(), config.GetArgs(), err); got != "[run] [gpu0 own] <nil>" {
		t.Error(got)
	}
}

func TestAppArmorIsAlsoInTheOlderField(t *testing.T) {
	for profile, want := range map[string]string{
		"null": "", "{type: RuntimeDefault}": "runtime/default", "{type: Unconfined}": "unconfined", "{type: Localhost, localhostProfile: db}": "localhost/db",
	} {
		config, err := configure(t, "containers: [{name: c, securityContext: {appArmorProfile: "+profile+"}}]", &cri.Image{})
		if got := config.GetLinux().GetSecurityContext().GetApparmorProfile(); err != nil || got != want { //nolint:staticcheck // cri-dockerd reads it.
			t.Errorf("%s: %q, %v; want %q", profile, got, err, want)
		}
	}
}
