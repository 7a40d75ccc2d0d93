package lab

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"deckhand/internal/imagefile"
)

const containerdConfig = `version = 3
imports = []
[plugins.'io.containerd.cri.v1.images'.pinned_images]
sandbox = '` + Image + `'
[plugins.'io.containerd.cri.v1.runtime']
# Both let it work on a restricted host.
restrict_oom_score_adj = true
disable_hugetlb_controller = true
[plugins.'io.containerd.cri.v1.runtime'.cni]
conf_dir = '/run/cni'
use_internal_loopback = true
bin_dirs = [%q, '/opt/cni/bin', '/usr/lib/cni', '/usr/libexec/cni']
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]
BinaryName = %q
`

// containerd1Config says the same to containerd 1.6 and 1.7, which need the plugin loopback too.
const containerd1Config = `version = 2
[plugins.'io.containerd.grpc.v1.cri']
sandbox_image = '` + Image + `'
restrict_oom_score_adj = true
disable_hugetlb_controller = true
[plugins.'io.containerd.grpc.v1.cri'.cni]
conf_dir = '/run/cni'
bin_dir = %q
[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.runc]
runtime_type = 'io.containerd.runc.v2'
options = {BinaryName = %q}
`

const network = `{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "bridge", "bridge": "pods", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": %q}}]}`

const idleScript = "trap exit TERM; sleep 86400 & wait"

// requireSeccomp fails at once where no sandbox would ever start.
func (l *Lab) requireSeccomp() {
	l.t.Helper()
	if version, err := l.Try("runc", "--version"); !strings.Contains(version, "libseccomp") {
		l.t.Fatalf("there is no runc with seccomp (%q, %v); install libseccomp's headers and pkg-config, and run make", version, err)
	}
}

// StartRuntime starts the runtime that the options name on the lab's own host.
func (l *Lab) StartRuntime() {
	const podSubnet = "10.98.0.0/16"
	if l.bundled {
		l.startBundledRuntime(append([]string{"--subnet=" + podSubnet}, l.runtimeFlags...)...)
	} else {
		l.startContainerd(podSubnet)
	}
}

// Crictl returns the command line that runs crictl on a machine's runtime.
func Crictl(args ...string) []string {
	return append([]string{"crictl", "--config=/dev/null", "--runtime-endpoint=" + RuntimeEndpoint, "--timeout=1m"}, args...)
}

func (l *Lab) startContainerd(podSubnet string) {
	l.Write("/run/cni/lab.conflist", fmt.Sprintf(network, podSubnet))
	config, plugins := containerdConfig, checkout()+"/bin/cni"
	if older := os.Getenv("CONTAINERD"); older != "" {
		config, plugins = containerd1Config, checkout()+"/bin/tools/containerd-"+older+"/cni"
	}
	l.Write("/run/containerd.toml", fmt.Sprintf(config, cmp.Or(os.Getenv("CNI_PATH"), plugins), cmp.Or(os.Getenv("RUNC"), "runc")))
	l.Containerd = l.Spawn("containerd", "--config=/run/containerd.toml")
	l.UntilSucceeds("ctr", "--connect-timeout=1s", "version")
	if want := os.Getenv("CONTAINERD"); !strings.Contains(l.Do("containerd", "--version"), want) {
		l.t.Fatalf("the containerd on PATH is not %s; run test/lab/install", want)
	}
	l.ImportImage(Image, idleScript)
}

// ImportImage gives containerd an image of busybox that runs a shell script.
func (l *Lab) ImportImage(name, script string) {
	l.Write("/run/image.tar", string(l.busyboxImage(name, script)))
	l.Do("ctr", "--namespace=k8s.io", "images", "import", "--local", "/run/image.tar")
}

// ImportProgram gives containerd an image that runs a program of this host.
func (l *Lab) ImportProgram(name, path string) {
	l.Do("mkimage", name, runtime.GOARCH, path, "/run/image.tar")
	l.Do("ctr", "--namespace=k8s.io", "images", "import", "--local", "/run/image.tar")
}

// Registries is the bundled runtime's --registry-dir.
const Registries = "/run/registries"

func (l *Lab) startBundledRuntime(flags ...string) {
	l.Write("/run/images/busybox.tar", string(l.busyboxImage(Image, idleScript)))
	l.must(os.Mkdir(l.root+Registries, 0o750))
	argv := []string{filepath.Join(l.programs, "deckhand-containerd"), "--run-dir=/run/containerd", "--image-dir=/run/images," + checkout() + "/bin/images"}
	if l.programs == "" { // Another build may lack the flag.
		argv = append(argv, "--registry-dir="+Registries)
	}
	l.Containerd = l.Spawn(append(argv, flags...)...)
	l.UntilSucceeds("test", "-e", "/run/containerd/ready")
}

func (l *Lab) busyboxImage(name, script string) []byte {
	path, err := exec.LookPath("busybox")
	l.must(err)
	program, err := os.ReadFile(path)
	l.must(err)
	files := []imagefile.File{
		{Name: "bin/", Mode: 0o755}, {Name: "etc/", Mode: 0o755}, {Name: "tmp/", Mode: 0o755}, {Name: "bin/busybox", Mode: 0o755, Data: program},
	}
	for _, applet := range strings.Fields(l.Do(path, "--list")) {
		if applet != "busybox" {
			files = append(files, imagefile.File{Name: "bin/" + applet, Mode: 0o755, Link: "busybox"})
		}
	}
	var archive bytes.Buffer
	config := oci.ImageConfig{Env: []string{"PATH=/bin"}, Cmd: []string{"sh", "-c", script}}
	l.must(imagefile.Write(&archive, name, runtime.GOARCH, config, files))
	return archive.Bytes()
}
