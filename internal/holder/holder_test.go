package holder

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// usualSpec is what containerd writes for the sandbox of a plain pod.
func usualSpec() *specs.Spec {
	return &specs.Spec{Hostname: "web", Linux: &specs.Linux{
		Sysctl: map[string]string{"net.ipv4.ip_unprivileged_port_start": "0"},
		Namespaces: []specs.LinuxNamespace{
			{Type: specs.PIDNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace}, {Type: specs.MountNamespace},
			{Type: specs.NetworkNamespace, Path: "/run/netns/a"},
		},
	}}
}

func asRead(t *testing.T, spec *specs.Spec) *Spec {
	var read Spec
	text, err := json.Marshal(spec)
	if err := errors.Join(err, json.Unmarshal(text, &read)); err != nil {
		t.Fatal(err)
	}
	return &read
}

func TestAHolderMakesWhatTheSpecAsksFor(t *testing.T) {
	for name, tc := range map[string]struct {
		spec *specs.Spec
		want Namespaces
	}{
		"a plain pod":       {usualSpec(), Namespaces{Network: "/run/netns/a", UTS: true, IPC: true, Hostname: "web", Sysctls: usualSpec().Linux.Sysctl}},
		"all of the host's": {&specs.Spec{Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: specs.MountNamespace}}}}, Namespaces{}},
	} {
		got, ok := For(asRead(t, tc.spec))
		if diff := cmp.Diff(tc.want, got); !ok || diff != "" {
			t.Errorf("%s: ok is %v\n%s", name, ok, diff)
		}
	}
}

func TestAnythingElseIsLeftToTheOCIRuntime(t *testing.T) {
	for name, change := range map[string]func(*specs.Spec){
		"a user namespace":             func(s *specs.Spec) { s.Linux.Namespaces[0].Type = specs.UserNamespace },
		"another's IPC namespace":      func(s *specs.Spec) { s.Linux.Namespaces[1].Path = "/proc/7/ns/ipc" },
		"a new network namespace":      func(s *specs.Spec) { s.Linux.Namespaces[4].Path = "" },
		"the host's name":              func(s *specs.Spec) { s.Linux.Namespaces[2].Type = specs.CgroupNamespace },
		"the host's network sysctl":    func(s *specs.Spec) { s.Linux.Namespaces = s.Linux.Namespaces[:4] },
		"a sysctl of the whole kernel": func(s *specs.Spec) { s.Linux.Sysctl["kernel.core_pattern"] = "x" },
		"a sysctl with a path":         func(s *specs.Spec) { s.Linux.Sysctl["net./../kernel/core_pattern"] = "x" },
		"hooks":                        func(s *specs.Spec) { s.Hooks = &specs.Hooks{} },
		"a domain name":                func(s *specs.Spec) { s.Domainname = "example" },
		"a network device":             func(s *specs.Spec) { s.Linux.NetDevices = map[string]specs.LinuxNetDevice{"eth1": {Name: "fast"}} },
		"no Linux":                     func(s *specs.Spec) { s.Linux = nil },
	} {
		spec := usualSpec()
		change(spec)
		if _, ok := For(asRead(t, spec)); ok {
			t.Errorf("a holder would take a sandbox with %s", name)
		}
	}
}
