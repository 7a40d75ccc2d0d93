package podtest

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/pod/actions"
	"deckhand/agent/internal/pod/plan"
	"deckhand/agent/internal/runtime/images"
	"deckhand/internal/backoff"
	"deckhand/internal/critest"
	"deckhand/prober"
	"deckhand/volumemanager"
)

// hooks is a runtime in which an exec hook fails if its command is "false".
type hooks struct{ critest.Client }

func (hooks) ExecSync(_ context.Context, request *api.ExecSyncRequest, _ ...grpc.CallOption) (*api.ExecSyncResponse, error) {
	if request.GetCmd()[0] == "false" {
		return &api.ExecSyncResponse{ExitCode: 1}, nil
	}
	return &api.ExecSyncResponse{}, nil
}

// managers stands in for the agent's other parts. Nearly all that it is asked succeeds at once.
type managers struct {
	node    *Node
	folders actions.Folders
}

// Event records warnings, with the text of the events that say why a container is killed or has failed.
func (m managers) Event(_ runtime.Object, eventType, reason, message string) {
	switch {
	case reason == "Killing", reason == "Failed":
		m.node.record("event %s: %s", reason, message)
	case eventType == v1.EventTypeWarning:
		m.node.record("event %s", reason)
	}
}

// Run is the prober. It reports only what the transcript's probe command says.
func (m managers) Run(ctx context.Context, target prober.Target, report func(prober.Result)) {
	m.node.mu.Lock()
	m.node.probes[target.ID] = report
	m.node.mu.Unlock()
	<-ctx.Done()
	m.node.mu.Lock()
	defer m.node.mu.Unlock()
	delete(m.node.probes, target.ID)
}

func (m managers) WaitMounted(context.Context, *v1.Pod, func(string)) error {
	m.node.mu.Lock()
	defer m.node.mu.Unlock()
	if m.node.atAttachLimit {
		return &volumemanager.AttachLimitError{Volume: "data", Driver: "disks.test"}
	}
	return nil
}

func (managers) Facts(string) plan.Node {
	return plan.Node{Runtime: "fake", CrashLoopBackOff: backoff.Policy{Initial: 10 * time.Second, Max: 5 * time.Minute}}
}

func (m managers) RemovePodDir(uid types.UID) error {
	return os.RemoveAll(filepath.Join(m.folders.PodsDir, string(uid)))
}

func (managers) Retain(podLogDir string) error { return os.RemoveAll(podLogDir) }

func (managers) ContainerMounts(context.Context, volumemanager.MountRequest) ([]*api.Mount, []*api.Device, error) {
	return nil, nil, nil
}

func (managers) Publish(*v1.Pod, bool, bool)                            {}
func (managers) SetPod(*v1.Pod)                                         {}
func (managers) RegisterPod(*v1.Pod)                                    {}
func (managers) UnregisterPod(types.UID)                                {}
func (managers) Watch(string, string)                                   {}
func (managers) Forget(string)                                          {}
func (managers) Reuse(string)                                           {}
func (managers) SupplementalGroups(types.UID) []int64                   { return nil }
func (managers) Path(types.UID, string) (string, error)                 { return "", os.ErrNotExist }
func (managers) Release(context.Context, types.UID, func(string)) error { return nil }
func (managers) Secret(context.Context, types.UID, string, string) (*v1.Secret, error) {
	return nil, os.ErrNotExist
}
func (managers) ConfigMap(context.Context, types.UID, string, string) (*v1.ConfigMap, error) {
	return nil, os.ErrNotExist
}
func (managers) Handler(_ context.Context, class string) (string, error)        { return class, nil }
func (managers) Features(string) *api.RuntimeHandlerFeatures                    { return nil }
func (managers) Ensure(context.Context, images.Request) (*api.Image, error)     { return &api.Image{}, nil }
func (managers) LinkedTo(context.Context, *v1.Pod, bool) ([]*v1.Service, error) { return nil, nil }
