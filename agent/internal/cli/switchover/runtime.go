package switchover

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/cri"
)

// steadyAfter is how long a container that has restarted must run to be out of its crash loop, as for the back-off.
const steadyAfter = 10 * time.Minute

// A listing is all that the container runtime has, in any state.
type listing struct {
	containers []*api.Container
	sandboxes  []*api.PodSandbox
}

// listRuntime also returns its connection, for further calls. The caller closes that, unless there is an error.
func listRuntime(ctx context.Context, endpoint string) (listing, *cri.Runtime, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	runtime, err := cri.Dial(endpoint, "", askTimeout)
	if err != nil {
		return listing{}, nil, err
	}
	containers, err := runtime.ListContainers(ctx, &api.ListContainersRequest{})
	if err != nil {
		return listing{}, nil, errors.Join(err, runtime.Close())
	}
	sandboxes, err := runtime.ListPodSandbox(ctx, &api.ListPodSandboxRequest{})
	if err != nil {
		return listing{}, nil, errors.Join(err, runtime.Close())
	}
	return listing{containers.GetContainers(), sandboxes.GetItems()}, runtime, nil
}

// podName returns NAMESPACE/POD from the labels of a container or a sandbox.
func podName(labels map[string]string) string {
	return labels[podstate.LabelPodNamespace] + "/" + labels[podstate.LabelPodName]
}

// running returns the pods' running containers, sorted by pod and name.
func (l listing) running() (running []Container) {
	sources := map[string]podstate.Source{}
	for _, sandbox := range l.sandboxes {
		sources[sandbox.GetId()] = podstate.Source(sandbox.GetAnnotations()[podstate.AnnotationSource])
	}
	for _, c := range l.containers {
		if uid := c.GetLabels()[podstate.LabelPodUID]; c.GetState() == api.ContainerState_CONTAINER_RUNNING && uid != "" {
			running = append(running, Container{
				ID: c.GetId(), Name: c.GetMetadata().GetName(), Pod: podName(c.GetLabels()), PodUID: types.UID(uid),
				Source: sources[c.GetPodSandboxId()], hasPreStop: c.GetAnnotations()[podstate.AnnotationPreStop] != "",
			})
		}
	}
	slices.SortFunc(running, func(a, b Container) int { return cmp.Or(cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Name, b.Name)) })
	return running
}

// livePod returns the name of a pod that has a ready sandbox. One that has none has ended or gone.
func (l listing) livePod(uid types.UID) (name string, live bool) {
	for _, sandbox := range l.sandboxes {
		if sandbox.GetState() == api.PodSandboxState_SANDBOX_READY && types.UID(sandbox.GetLabels()[podstate.LabelPodUID]) == uid {
			return podName(sandbox.GetLabels()), true
		}
	}
	return "", false
}

// container returns nil for an id that is not listed.
func (l listing) container(id string) *api.Container {
	at := slices.IndexFunc(l.containers, func(c *api.Container) bool { return c.GetId() == id })
	if at < 0 {
		return nil
	}
	return l.containers[at]
}

// killed reports whether a signal has ended a container.
func (l listing) killed(ctx context.Context, runtime api.RuntimeServiceClient, id string) bool {
	c := l.container(id)
	if c == nil || c.GetState() == api.ContainerState_CONTAINER_RUNNING {
		return false
	}
	code := status(ctx, runtime, c).GetExitCode()
	return code == 128+int32(syscall.SIGTERM) || code == 128+int32(syscall.SIGKILL)
}

// crashLooping reports whether a container is young, and follows one in its sandbox that did not last either.
func (l listing) crashLooping(ctx context.Context, runtime api.RuntimeServiceClient, id string) bool {
	c := l.container(id)
	at := slices.IndexFunc(l.containers, func(other *api.Container) bool {
		return other.GetPodSandboxId() == c.GetPodSandboxId() && other.GetMetadata().GetName() == c.GetMetadata().GetName() &&
			other.GetMetadata().GetAttempt()+1 == c.GetMetadata().GetAttempt()
	})
	if at < 0 || time.Since(time.Unix(0, c.GetCreatedAt())) > steadyAfter {
		return false
	}
	before := status(ctx, runtime, l.containers[at])
	return time.Duration(before.GetFinishedAt()-before.GetStartedAt()) < steadyAfter
}

// status returns nil for a container that has been removed since it was listed.
func status(ctx context.Context, runtime api.RuntimeServiceClient, c *api.Container) *api.ContainerStatus {
	reply, _ := runtime.ContainerStatus(ctx, &api.ContainerStatusRequest{ContainerId: c.GetId()})
	return reply.GetStatus()
}
