package simulation

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/pod/plan"
	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/images"
	"deckhand/internal/backoff"
	"deckhand/volumemanager"
)

// cluster is the API server and the registry, and stands in for the agent's other parts.
type cluster struct{ *life }

func (cluster) Event(runtime.Object, string, string, string) {}
func (cluster) Features(string) *api.RuntimeHandlerFeatures  { return nil }
func (cluster) Current() *v1.Node                            { return &v1.Node{} }
func (cluster) Refresh(context.Context) *v1.Node             { return &v1.Node{} }
func (cluster) SetStatic(map[types.NamespacedName]bool)      {}
func (cluster) MirrorUID(*v1.Pod) types.UID                  { return "" }
func (cluster) RegisterPod(*v1.Pod)                          {}
func (cluster) UnregisterPod(types.UID)                      {}

func (c cluster) Handler(_ context.Context, class string) (handler string, err error) {
	c.locked(func() { handler = c.classes[class] })
	if handler == "" {
		return "", errFault
	}
	return handler, nil
}

func (cluster) Facts(string) plan.Node {
	return plan.Node{Runtime: "containerd", CrashLoopBackOff: backoff.Policy{Initial: time.Second, Max: 10 * time.Second}}
}

func (cluster) Secret(context.Context, types.UID, string, string) (*v1.Secret, error) {
	return &v1.Secret{}, nil
}

func (cluster) ConfigMap(context.Context, types.UID, string, string) (*v1.ConfigMap, error) {
	return &v1.ConfigMap{}, nil
}

func (cluster) LinkedTo(context.Context, *v1.Pod, bool) ([]*v1.Service, error) { return nil, nil }

func (c cluster) Ensure(ctx context.Context, _ images.Request) (*api.Image, error) {
	return &api.Image{}, c.fault(ctx)
}

// Publish writes a status. Some writes never come.
func (c cluster) Publish(pod *v1.Pod, _, deletable bool) {
	c.runtime.Lock()
	defer c.runtime.Unlock()
	known := c.pods[pod.UID]
	if known == nil || c.dead {
		return
	}
	c.checkStatus(known, pod)
	if deletable {
		delete(c.pods, pod.UID)
		c.set.DeleteAPI(known)
	} else if c.calm || podstate.Terminal(pod.Status.Phase) || c.random.IntN(3) > 0 {
		written := *known
		written.Status = pod.Status
		c.pods[pod.UID] = &written
	}
}

// objects has an object of every name, and forgets what is written.
type objects[T any] struct {
	*life
	named func(name string) *T
}

func (o objects[T]) Get(ctx context.Context, name string) (*T, error) {
	return o.named(name), o.fault(ctx)
}
func (objects[T]) Create(_ context.Context, value *T) (*T, error) { return value, nil }

func (objects[T]) Update(_ context.Context, value *T, _ ...string) (*T, error) { return value, nil }

func (o objects[T]) Patch(_ context.Context, name string, _ types.PatchType, _ []byte, _ ...string) (*T, error) {
	return o.named(name), nil
}

// storage binds each claim to a CSI volume of its name. The one named sole is ReadWriteOncePod.
func (c cluster) storage() *volumemanager.Cluster {
	return &volumemanager.Cluster{
		Claims: func(string) volumemanager.Resource[v1.PersistentVolumeClaim] {
			return objects[v1.PersistentVolumeClaim]{c.life, func(name string) *v1.PersistentVolumeClaim {
				return &v1.PersistentVolumeClaim{Spec: v1.PersistentVolumeClaimSpec{VolumeName: name}, Status: v1.PersistentVolumeClaimStatus{Phase: v1.ClaimBound}}
			}}
		},
		Volumes: objects[v1.PersistentVolume]{c.life, func(name string) *v1.PersistentVolume {
			mode := v1.ReadWriteOnce
			if name == "sole" {
				mode = v1.ReadWriteOncePod
			}
			return &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.PersistentVolumeSpec{
				AccessModes: []v1.PersistentVolumeAccessMode{mode}, ClaimRef: &v1.ObjectReference{},
				PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: name}},
			}}
		}},
		Drivers: objects[storagev1.CSIDriver]{c.life, func(string) *storagev1.CSIDriver {
			return &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)}}
		}},
		CSINodes: objects[storagev1.CSINode]{c.life, func(string) *storagev1.CSINode { return &storagev1.CSINode{} }},
		Nodes:    objects[v1.Node]{c.life, func(string) *v1.Node { return &v1.Node{} }},
	}
}
