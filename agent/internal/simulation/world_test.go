package simulation

import (
	"context"
	"os"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/images"
	"deckhand/agent/internal/plan"
	"deckhand/agent/internal/podstate"
	"deckhand/cm"
	"deckhand/volumemanager"
)

// neighbours stand in for all that a worker calls but the runtime. They check
// the order of its calls against the world.
type neighbours struct{ *world }

func (neighbours) Event(runtime.Object, string, string, string)    {}
func (neighbours) Facts(string) plan.Node                          { return plan.Node{Runtime: "fake", BackOff: backOff} }
func (neighbours) Features(string) *api.RuntimeHandlerFeatures     { return nil }
func (neighbours) Handler(context.Context, string) (string, error) { return "", nil }
func (neighbours) Current() *v1.Node                               { return &v1.Node{} }
func (neighbours) Fresh(context.Context) *v1.Node                  { return &v1.Node{} }
func (neighbours) SetStatic(map[types.NamespacedName]bool)         {}
func (neighbours) MirrorUID(*v1.Pod) types.UID                     { return "" }
func (neighbours) Watch(_, _ string)                               {}
func (neighbours) Forget(string)                                   {}
func (neighbours) Hold(*v1.Pod)                                    {}
func (neighbours) Drop(types.UID)                                  {}
func (neighbours) Secret(context.Context, string, string) (*v1.Secret, error) {
	return &v1.Secret{}, nil
}
func (neighbours) ConfigMap(context.Context, string, string) (*v1.ConfigMap, error) {
	return &v1.ConfigMap{}, nil
}
func (neighbours) LinkedTo(context.Context, *v1.Pod, bool) ([]*v1.Service, error) { return nil, nil }

var backOff = plan.BackOff{Initial: time.Second, Max: 10 * time.Second}

func (n neighbours) Ensure(ctx context.Context, _ images.Request) (*api.Image, error) {
	return &api.Image{}, n.fault(ctx, "pull", false)
}

// Publish is the API server, to which some writes never come.
func (n neighbours) Publish(pod *v1.Pod, static, deletable bool) {
	n.runtime.Lock()
	defer n.runtime.Unlock()
	known := n.pods[pod.UID]
	if known == nil || n.killed {
		return
	}
	before := &known.Status
	if podstate.Terminal(before.Phase) && before.Phase != pod.Status.Phase && !static {
		n.t.Errorf("%s went from %s to %s", pod.Name, before.Phase, pod.Status.Phase)
	}
	if podstate.Terminal(pod.Status.Phase) && (n.running(pod.UID) > 0 || n.held[pod.UID]) {
		n.t.Errorf("%s is %s while it runs or holds resources", pod.Name, pod.Status.Phase)
	}
	for c := range podstate.Containers(pod) {
		if was, is := podstate.ContainerStatus(before, c.Name), podstate.ContainerStatus(&pod.Status, c.Name); was != nil && is.RestartCount < was.RestartCount {
			n.t.Errorf("%s/%s: the restart count fell from %d to %d", pod.Name, c.Name, was.RestartCount, is.RestartCount)
		}
	}
	if deletable {
		delete(n.pods, pod.UID)
		n.agent.DeleteAPI(known)
	} else if n.calm || podstate.Terminal(pod.Status.Phase) || n.random.IntN(3) > 0 {
		written := *known
		written.Status = pod.Status
		n.pods[pod.UID] = &written
	}
}

// change takes a step that may fail, on one of the world's tables.
func (w *world) change(ctx context.Context, table map[types.UID]bool, uid types.UID, take bool) error {
	if err := w.fault(ctx, "neighbour", false); err != nil {
		return err
	}
	w.runtime.Lock()
	defer w.runtime.Unlock()
	if table[uid] = true; !take {
		if delete(table, uid); w.running(uid) > 0 {
			w.t.Errorf("pod %s loses its volumes or resources while it runs", uid)
		}
	}
	return nil
}

type volumes struct{ *world }

func (volumes) SetPod(*v1.Pod)                         {}
func (volumes) SupplementalGroups(types.UID) []int64   { return nil }
func (volumes) Path(types.UID, string) (string, error) { return "", os.ErrNotExist }
func (volumes) ContainerMounts(context.Context, volumemanager.MountRequest) ([]*api.Mount, []*api.Device, error) {
	return nil, nil, nil
}

func (v volumes) WaitMounted(ctx context.Context, pod *v1.Pod, _ func(string)) error {
	return v.change(ctx, v.mounted, pod.UID, true)
}
func (v volumes) Release(ctx context.Context, uid types.UID) error {
	return v.change(ctx, v.mounted, uid, false)
}

func (v volumes) RemovePodDir(uid types.UID) error {
	v.runtime.Lock()
	defer v.runtime.Unlock()
	if v.mounted[uid] {
		v.t.Errorf("the folder of pod %s is removed with its volumes mounted", uid)
	}
	return os.RemoveAll(filepath.Join(v.folders.PodsDir, string(uid)))
}

type ledger struct{ *world }

func (ledger) Admit(*v1.Pod, *v1.Node) error                                     { return nil }
func (ledger) Adopt(*v1.Pod, []cm.Container)                                     {}
func (ledger) Victims(*v1.Pod, *v1.Node) []*v1.Pod                               { return nil }
func (ledger) Allocatable() v1.ResourceList                                      { return nil }
func (ledger) Update(pod *v1.Pod) *v1.Pod                                        { return pod }
func (ledger) CgroupParent(*v1.Pod) string                                       { return "" }
func (ledger) ContainerStarted(types.UID, string, string)                        {}
func (ledger) ContainerEnded(types.UID, string, string)                          {}
func (ledger) Resizing(types.UID) cm.Resizing                                    { return cm.Resizing{} }
func (ledger) Describe(*v1.Pod, *v1.PodStatus)                                   {}
func (ledger) RemoveCgroup(types.UID) error                                      { return nil }
func (ledger) Actuate(context.Context, types.UID, string) error                  { return nil }
func (ledger) ContainerCreated(context.Context, types.UID, string, string) error { return nil }
func (ledger) SandboxResources(*v1.Pod) (_, _ *api.LinuxContainerResources)      { return nil, nil }
func (ledger) ConfigureContainer(context.Context, *v1.Pod, *v1.Container, *api.ContainerConfig) error {
	return nil
}

func (l ledger) Prepare(ctx context.Context, pod *v1.Pod, _ func(string)) error {
	return l.change(ctx, l.held, pod.UID, true)
}
func (l ledger) Release(ctx context.Context, uid types.UID) error {
	return l.change(ctx, l.held, uid, false)
}

func (l ledger) PodsOnNode() (all []types.UID) {
	l.runtime.Lock()
	defer l.runtime.Unlock()
	for uid := range l.held {
		all = append(all, uid)
	}
	return all
}
