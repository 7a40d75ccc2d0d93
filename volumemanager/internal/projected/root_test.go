//go:build root

package projected

import (
	"context"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	authentication "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/volumemanager/internal/volume"
)

// keyed has ConfigMaps and Secrets with the key "k", and tokens.
type keyed struct{ volume.Objects }

func (keyed) ConfigMap(context.Context, types.UID, string, string) (*v1.ConfigMap, error) {
	return &v1.ConfigMap{Data: map[string]string{"k": ""}}, nil
}

func (keyed) Secret(context.Context, types.UID, string, string) (*v1.Secret, error) {
	return &v1.Secret{Data: map[string][]byte{"k": nil}}, nil
}

func (keyed) Token(context.Context, *v1.Pod, string, int64) (authentication.TokenRequestStatus, time.Time, error) {
	return authentication.TokenRequestStatus{}, time.Time{}, nil
}

func TestAnItemsUserWinsOverTheVolumesAndThatOverThePods(t *testing.T) {
	own, usual := new(int64(1001)), new(int64(1002))
	pod := &v1.Pod{Spec: v1.PodSpec{SecurityContext: &v1.PodSecurityContext{RunAsUser: new(int64(1003))}, Containers: []v1.Container{{}}}}
	items := []v1.KeyToPath{{Key: "k", Path: "own", User: own}, {Key: "k", Path: "usual"}}
	for name, source := range map[string]v1.VolumeSource{
		"configMap":   {ConfigMap: &v1.ConfigMapVolumeSource{DefaultUser: usual, Items: items}},
		"secret":      {Secret: &v1.SecretVolumeSource{DefaultUser: usual, Items: items}},
		"downwardAPI": {DownwardAPI: &v1.DownwardAPIVolumeSource{DefaultUser: usual, Items: []v1.DownwardAPIVolumeFile{{Path: "own", User: own}, {Path: "usual"}}}},
		"token": {Projected: &v1.ProjectedVolumeSource{DefaultUser: usual, Sources: []v1.VolumeProjection{
			{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "own", User: own}},
			{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "usual"}}}}},
	} {
		dir := t.TempDir()
		c := &content{objects: keyed{}, pod: pod, files: files{}, reserve: unlimited}
		if err := c.gather(t.Context(), asProjection(&v1.Volume{VolumeSource: source})); err != nil {
			t.Fatal(err)
		}
		if err := write(t.Context(), dir, c.files, nil, unused); err != nil {
			t.Fatal(err)
		}
		for path, want := range map[string]int64{"own": *own, "usual": *usual} {
			var stat unix.Stat_t
			if err := unix.Stat(dir+"/"+path, &stat); err != nil || int64(stat.Uid) != want {
				t.Errorf("%s: %s belongs to %d, %v; want %d", name, path, stat.Uid, err, want)
			}
		}
	}
}
