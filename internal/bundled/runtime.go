// Package bundled runs containerd as Deckhand's own runtime. It has a socket,
// folders, a bridge and a subnet of its own, and changes no setting of the kernel.
package bundled

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	_ "github.com/containerd/containerd/v2/cmd/containerd/builtins" // containerd's plugins register themselves.
	"github.com/containerd/containerd/v2/cmd/containerd/command"
	"github.com/spf13/pflag"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/internal/cricalls"
	"deckhand/internal/idlememory"
	"deckhand/internal/unixgrpc"
	"deckhand/internal/unpack"
)

// SandboxImage is made from cmd/pause.
const SandboxImage = "localhost/deckhand/pause:1"

// A Runtime is the settings of one bundled containerd.
type Runtime struct {
	StateDir, RunDir string
	// ProgramDir holds the shim and, in cni/, the network plugins. A runc or crun there wins over that on PATH.
	ProgramDir     string
	ImageDirs      []string
	Bridge, Subnet string
	Masquerade     bool
	CNIConfigDir   string
	SystemdCgroups bool
	Overrides      string
	RegistryDir    string
	// OCIRuntime is "auto", "crun" or "runc".
	OCIRuntime      string
	PauseContainers bool
}

// AddFlags declares the settings as flags.
func (r *Runtime) AddFlags(flags *pflag.FlagSet) {
	self, _ := os.Executable() // Without it, the flag must be given.
	flags.StringVar(&r.StateDir, "state-dir", "/var/lib/deckhand/runtime", "folder of images and containers")
	flags.StringVar(&r.RunDir, "run-dir", "/run/deckhand", "folder of the socket, containerd.sock, and of what ends with a reboot")
	flags.StringVar(&r.ProgramDir, "program-dir", filepath.Dir(self), "folder of the shim, cni/ and, unless it is on PATH, runc or crun")
	flags.StringVar(&r.OCIRuntime, "oci-runtime", "auto", "what runs new pods' containers: crun, runc, or auto for crun if it can do all that is needed here")
	flags.BoolVar(&r.PauseContainers, "pause-containers", false, "give every pod a pause container, for tools that look for one; pods start more slowly")
	flags.StringSliceVar(&r.ImageDirs, "image-dir", nil, "folders whose image archives are imported, now and when they appear")
	flags.StringVar(&r.Bridge, "bridge", "deckhand0", "name of the pods' bridge")
	flags.StringVar(&r.Subnet, "subnet", "10.213.0.0/24", "addresses of the pods; the first is the bridge's")
	flags.BoolVar(&r.Masquerade, "masquerade", false, "let pods reach other machines; this turns on IP forwarding, and needs iptables or nft")
	flags.StringVar(&r.CNIConfigDir, "cni-conf-dir", "", "use the network that this folder configures, with plugins from /opt/cni/bin too, and make no bridge")
	flags.BoolVar(&r.SystemdCgroups, "systemd-cgroups", false, "have systemd make the cgroups")
	flags.StringVar(&r.RegistryDir, "registry-dir", "/etc/deckhand/registries", "folder with a REGISTRY/hosts.toml for each mirror, private authority or plain-HTTP registry; used if it exists at the start")
	flags.StringVar(&r.Overrides, "overrides", "", "pattern of TOML files to lay over containerd's configuration")
}

func (r *Runtime) socket() string { return filepath.Join(r.RunDir, "containerd.sock") }

// Serve runs containerd until it gets SIGTERM. Containers outlive it. Once the
// image folders have been imported, it makes the file "ready" in the run folder.
func (r *Runtime) Serve(ctx context.Context) error {
	subnet, err := netip.ParsePrefix(r.Subnet)
	if err != nil || subnet != subnet.Masked() {
		return fmt.Errorf("--subnet: %q is not a network; give one such as 10.213.0.0/24", r.Subnet)
	}
	if err := errors.Join(os.MkdirAll(r.StateDir, 0o711), os.MkdirAll(r.RunDir, 0o711)); err != nil { // Pods with user namespaces pass through.
		return err
	}
	ociProgram, err := r.linkPrograms(ctx)
	if err != nil {
		return err
	}
	if err := r.startNetwork(ctx, subnet); err != nil {
		return err
	}
	config, err := r.writeConfig(ociProgram)
	if err != nil {
		return err
	}
	ready := filepath.Join(r.RunDir, "ready")
	if err := os.Remove(ready); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go r.importImages(ctx, ready)
	go idlememory.Return(ctx)
	unpack.Register()
	registerExitCodes()
	cricalls.Register(!r.PauseContainers)
	r.restoreBundleExits()
	return command.App().Run(ctx, []string{"containerd", "--config", config})
}

// Clean removes every pod of the running runtime, and then its bridge.
func (r *Runtime) Clean(ctx context.Context) error {
	conn, err := unixgrpc.Client(r.socket())
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	service := cri.NewRuntimeServiceClient(conn)
	sandboxes, err := service.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
	if err != nil {
		return fmt.Errorf("ask the runtime at %s, which must be running: %w", r.socket(), err)
	}
	for _, sandbox := range sandboxes.GetItems() {
		if _, err := service.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()}); err != nil {
			return fmt.Errorf("remove pod %q: %w", sandbox.GetMetadata().GetName(), err)
		}
	}
	return r.removeNetwork(ctx)
}
