package switchover

// A starting kubelet fails a running pod whose device plugin has not yet registered again, unless
// it finds each container that holds a device running. It looks at any one container of the name,
// which may be an earlier one that has exited. This file keeps such pods from being lost on the way back.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/cli/doctor"
	"deckhand/agent/internal/kubeletstate"
	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/cri"
)

// checkDeviceHolders reports each pod that nothing can protect: a container of it holds a device and does not run.
// On the way to Deckhand that is only a warning, since a kubelet starts only if the switch fails.
func (p *preparation) checkDeviceHolders(holders []kubeletstate.DeviceHolder, listed listing) {
	running := listed.running()
	for _, holder := range holders {
		pod, live := listed.livePod(holder.Pod)
		if !live || slices.ContainsFunc(running, func(c Container) bool { return c.PodUID == holder.Pod && c.Name == holder.Container }) {
			continue
		}
		risk := fmt.Sprintf("the kubelet may fail it as it starts, since its container %s has a device and is not running", holder.Container)
		switch {
		case p.To == Deckhand:
			p.note(doctor.Warn, "pod", "", "%s: if the switch fails and returns, %s", pod, risk)
		case matches(p.MayRestart, pod):
			p.note(doctor.Warn, "pod", "", "%s: %s", pod, risk)
		default:
			p.note(doctor.Fail, "pod", "To accept that, give --allow-restart="+pod, "%s: %s", pod, risk)
		}
	}
}

// earlierContainers returns the exited containers that have the name of a running one with a device.
func earlierContainers(holders []kubeletstate.DeviceHolder, all []*api.Container) (earlier []*api.Container) {
	holderOf := func(c *api.Container) kubeletstate.DeviceHolder {
		return kubeletstate.DeviceHolder{Pod: types.UID(c.GetLabels()[podstate.LabelPodUID]), Container: c.GetMetadata().GetName()}
	}
	for _, c := range all {
		if c.GetState() == api.ContainerState_CONTAINER_EXITED && slices.Contains(holders, holderOf(c)) && slices.ContainsFunc(all, func(other *api.Container) bool {
			return other.GetState() == api.ContainerState_CONTAINER_RUNNING && holderOf(other) == holderOf(c)
		}) {
			earlier = append(earlier, c)
		}
	}
	return earlier
}

// announceRemovals says what [removeEarlierContainers] will do. On the way to Deckhand, only a return does it.
func (p *preparation) announceRemovals(holders []kubeletstate.DeviceHolder, listed listing) {
	condition := ""
	if p.To == Deckhand {
		condition = "if the switch fails and returns, "
	}
	for _, c := range earlierContainers(holders, listed.containers) {
		p.note(doctor.Warn, "pod", "Its Last State and kubectl logs --previous go with it. Its log file stays.",
			"%s: %san exited instance of its container %s will be removed, to keep the kubelet from failing the pod",
			podName(c.GetLabels()), condition, c.GetMetadata().GetName())
	}
}

// removeEarlierContainers leaves their logs where they are. It describes those that it has removed, even with an error.
func removeEarlierContainers(ctx context.Context, endpoint, checkpointDir string) (removed []string, err error) {
	holders, err := kubeletstate.DeviceHolders(checkpointDir)
	if len(holders) == 0 {
		return nil, err
	}
	listed, runtime, err := listRuntime(ctx, endpoint)
	if err != nil {
		return nil, err
	}
	defer func() { _ = runtime.Close() }()
	for _, c := range earlierContainers(holders, listed.containers) {
		which := fmt.Sprintf("the exited container %s of %s (%.13s)", c.GetMetadata().GetName(), podName(c.GetLabels()), c.GetId())
		_, removeErr := runtime.RemoveContainer(ctx, &api.RemoveContainerRequest{ContainerId: c.GetId()})
		if removeErr == nil || cri.IsGone(removeErr) {
			removed = append(removed, which)
		} else {
			err = errors.Join(err, fmt.Errorf("remove %s: %w", which, removeErr))
		}
	}
	return removed, err
}
