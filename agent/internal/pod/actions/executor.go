// Package actions carries out the actions that a pod's plan lists: it mounts
// volumes, pulls images, and creates, starts, stops and removes sandboxes and
// containers. It decides nothing. Its counterpart is the acting half of the
// kubelet's kuberuntime package.
//
// # Concurrency
//
// An [Executor] has no state of its own, and serves all pods at once. Each call
// of [Executor.Run] works on the copies in its [Request], so it shares nothing
// with the worker that made it.
//
// # Cancellation
//
// Cancelling an action ends a wait, a pull or a hook. It does not cut off
// RunPodSandbox, CreateContainer or StartContainer, since a runtime fails a
// container whose start is cancelled.
package actions

import (
	"bytes"
	"context"
	"errors"
	"os"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/pod/checkpoint"
	"deckhand/agent/internal/runtime/crispec"
	"deckhand/agent/internal/runtime/images"
	"deckhand/internal/atomicfile"
	"deckhand/internal/limiter"
	"deckhand/volumemanager"
)

// An Executor runs actions. Set all its fields before the first call.
type Executor struct {
	Folders
	Checkpoints checkpoint.Store
	Spec        *crispec.Node
	Runtime     api.RuntimeServiceClient
	// HookUserAgent is the User-Agent of httpGet hooks that name none.
	HookUserAgent string
	// Limiter bounds how many sandboxes and containers the runtime works on at once.
	Limiter   *limiter.Limiter
	Tracker   Tracker
	Resources Resources
	Volumes   Volumes
	Objects   Objects
	Handlers  RuntimeHandlers
	Images    interface {
		Ensure(context.Context, images.Request) (*api.Image, error)
	}
	Services interface {
		LinkedTo(ctx context.Context, pod *v1.Pod, static bool) ([]*v1.Service, error)
	}
	// Resolver, if set, may give a pod a DNS server and a domain in place of Spec's.
	Resolver interface {
		AssignResolver(types.UID) (server, domain string)
	}
	Logs interface {
		Retain(podLogDir string) error
		Reuse(podLogDir string)
	}
	UserIDs interface {
		Range(context.Context, types.UID) ([]*api.IDMapping, error)
	}
	Events interface {
		Event(about runtime.Object, eventType, reason, message string)
	}
}

// Folders are where the files of pods lie.
type Folders struct {
	PodsDir     string // ROOT/pods
	LogsDir     string // /var/log/pods
	LogLinksDir string // /var/log/containers
	ResolvConf  string // empty for none
	NodeHosts   string // /etc/hosts
}

// A Tracker is told of each sandbox and container that an action creates or
// removes, so that the next observation includes it without a list.
type Tracker interface {
	Track(uid types.UID, sandboxID, id string)
	Forget(uid types.UID, id string)
}

// RuntimeHandlers answers questions about the runtime's handlers, such as runc or kata.
type RuntimeHandlers interface {
	// Handler returns the handler that a RuntimeClass names.
	Handler(ctx context.Context, class string) (string, error)
	// Features returns what a handler supports.
	Features(handler string) *api.RuntimeHandlerFeatures
}

// Resources is the container manager, which holds the pod's cgroup, CPUs, memory and devices.
type Resources interface {
	Allocatable() v1.ResourceList
	Prepare(ctx context.Context, pod *v1.Pod, waiting func(cause string)) error
	CgroupParent(*v1.Pod) string
	SandboxResources(*v1.Pod) (resources, overhead *api.LinuxContainerResources)
	DeviceEnvironment(context.Context, *v1.Pod, *v1.Container) (map[string]string, error)
	ConfigureContainer(context.Context, *v1.Pod, *v1.Container, *api.ContainerConfig) error
	ContainerCreated(ctx context.Context, uid types.UID, name, id string) error
	ContainerStarted(uid types.UID, name, id string)
	Actuate(ctx context.Context, uid types.UID, sandboxID string) error
	Release(context.Context, types.UID) error
	RemoveCgroup(types.UID) error
}

// Volumes is the volume manager.
type Volumes interface {
	WaitMounted(ctx context.Context, pod *v1.Pod, waiting func(cause string)) error
	ContainerMounts(context.Context, volumemanager.MountRequest) ([]*api.Mount, []*api.Device, error)
	SupplementalGroups(types.UID) []int64
	Path(uid types.UID, volume string) (string, error)
	Release(ctx context.Context, uid types.UID, waiting func(cause string)) error
	RemovePodDir(types.UID) error
}

// Objects is the cache of Secrets and ConfigMaps.
type Objects interface {
	UnregisterPod(types.UID)
	Secret(ctx context.Context, pod types.UID, namespace, name string) (*v1.Secret, error)
	ConfigMap(ctx context.Context, pod types.UID, namespace, name string) (*v1.ConfigMap, error)
}

// PrepareNode makes the log folders, and writes the sandboxes' seccomp profile
// to profilePath. It must return before the first action runs. If the profile
// cannot be written, sandboxes get the runtime's default.
func (e *Executor) PrepareNode(ctx context.Context, profilePath string) error {
	// Log shippers that do not run as root read these.
	if err := errors.Join(os.MkdirAll(e.LogsDir, 0o755), os.MkdirAll(e.LogLinksDir, 0o755)); err != nil {
		return err
	}
	profile := crispec.SandboxProfile()
	if old, _ := os.ReadFile(profilePath); !bytes.Equal(old, profile) {
		if err := atomicfile.Write(profilePath, profile, 0o600); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot write the sandboxes' seccomp profile; using the runtime's")
			return nil
		}
	}
	e.Spec.SandboxProfile = profilePath
	return nil
}
