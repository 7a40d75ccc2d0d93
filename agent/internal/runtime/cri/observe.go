package cri

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/podstate"
)

// Observe reads the status of one pod's sandboxes and containers from the runtime. It is
// the kubelet's GetPodStatus. With listFirst it lists the pod before that, to find what
// a failed or interrupted call may have created.
func (t *Tracker) Observe(ctx context.Context, uid types.UID, listFirst bool) (podstate.Observation, error) {
	var observed podstate.Observation
	if listFirst {
		if _, err := t.list(ctx, uid); err != nil {
			return observed, err
		}
	}
	t.mu.Lock()
	items := maps.Clone(t.pods[uid])
	t.mu.Unlock()

	// Containers come first: if one died with its sandbox, the sandbox must not
	// seem alive, or the container would be restarted in it.
	for id, it := range items {
		if id == it.sandboxID {
			continue
		}
		reply, err := t.runtime.ContainerStatus(ctx, &api.ContainerStatusRequest{ContainerId: id})
		if err == nil {
			observed.Instances = append(observed.Instances, instanceFrom(reply.GetStatus(), it.sandboxID))
		}
		if err := t.recordObservation(uid, id, int32(reply.GetStatus().GetState()), err); err != nil {
			return observed, fmt.Errorf("ask the runtime about container %.13s: %w", id, err)
		}
	}
	for id, it := range items {
		if id != it.sandboxID {
			continue
		}
		reply, err := t.runtime.PodSandboxStatus(ctx, &api.PodSandboxStatusRequest{PodSandboxId: id})
		if err == nil {
			observed.Sandboxes = append(observed.Sandboxes, sandboxFrom(reply.GetStatus()))
		}
		if err := t.recordObservation(uid, id, int32(reply.GetStatus().GetState()), err); err != nil {
			return observed, fmt.Errorf("ask the runtime about sandbox %.13s: %w", id, err)
		}
	}
	observed.Sort()
	return observed, nil
}

// recordObservation stores the state that a status call returned for an id, or forgets
// the id if it is gone. It returns any other error.
func (t *Tracker) recordObservation(uid types.UID, id string, state int32, err error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	it, known := t.pods[uid][id]
	switch {
	case IsGone(err):
		t.dropItemLocked(uid, id)
		return nil
	case err == nil && known:
		t.pods[uid][id] = item{it.sandboxID, state}
	}
	return err
}

// IsGone reports whether an error says that the runtime has no such thing.
func IsGone(err error) bool { return status.Code(err) == codes.NotFound }

func sandboxFrom(s *api.PodSandboxStatus) podstate.Sandbox {
	sandbox := podstate.Sandbox{
		ID: s.GetId(), Attempt: s.GetMetadata().GetAttempt(), Handler: s.GetRuntimeHandler(),
		Ready: s.GetState() == api.PodSandboxState_SANDBOX_READY, CreatedAt: timeFrom(s.GetCreatedAt()),
	}
	if ip := s.GetNetwork().GetIp(); ip != "" {
		sandbox.IPs = append(sandbox.IPs, ip)
	}
	for _, more := range s.GetNetwork().GetAdditionalIps() {
		sandbox.IPs = append(sandbox.IPs, more.GetIp())
	}
	return sandbox
}

func instanceFrom(c *api.ContainerStatus, sandboxID string) podstate.Instance {
	annotations := c.GetAnnotations()
	instance := podstate.Instance{
		ID: c.GetId(), SandboxID: sandboxID, Name: c.GetMetadata().GetName(), Attempt: int32(c.GetMetadata().GetAttempt()),
		CreatedAt: timeFrom(c.GetCreatedAt()), StartedAt: timeFrom(c.GetStartedAt()), FinishedAt: timeFrom(c.GetFinishedAt()),
		ExitCode: c.GetExitCode(), Reason: c.GetReason(), Message: c.GetMessage(),
		Image: c.GetImage().GetImage(), ImageRef: c.GetImageRef(), Hash: annotations[podstate.AnnotationHash],
		LogPath: c.GetLogPath(), Annotations: annotations, Resources: c.GetResources().GetLinux(), StopSignal: c.GetStopSignal(),
	}
	// The kubelet's containers have neither annotation, which reads as zero.
	instance.BackOffCount, _ = strconv.Atoi(annotations[podstate.AnnotationBackOffCount])
	instance.RestartAllCount, _ = strconv.Atoi(annotations[podstate.AnnotationRestartAllCount])
	switch c.GetState() {
	case api.ContainerState_CONTAINER_CREATED:
		instance.State = podstate.Created
	case api.ContainerState_CONTAINER_RUNNING:
		instance.State = podstate.Running
	case api.ContainerState_CONTAINER_EXITED:
		instance.State = podstate.Exited
	default:
		instance.State = podstate.Unknown
	}
	instance.User = userFrom(c.GetUser().GetLinux())
	for _, mount := range c.GetMounts() {
		if mount.GetContainerPath() == annotations[podstate.AnnotationMessagePath] {
			instance.TerminationFile = mount.GetHostPath()
		}
	}
	return instance
}

// userFrom returns nil for a user with an id that the kernel allows and the API server
// does not, since it would refuse the pod's whole status.
func userFrom(user *api.LinuxContainerUser) *v1.ContainerUser {
	ids := append([]int64{user.GetUid(), user.GetGid()}, user.GetSupplementalGroups()...)
	if user == nil || slices.Min(ids) < 0 || slices.Max(ids) > math.MaxInt32 {
		return nil
	}
	return &v1.ContainerUser{Linux: &v1.LinuxContainerUser{UID: user.GetUid(), GID: user.GetGid(), SupplementalGroups: user.GetSupplementalGroups()}}
}

func timeFrom(nanoseconds int64) time.Time {
	if nanoseconds <= 0 {
		return time.Time{}
	}
	return time.Unix(0, nanoseconds)
}
