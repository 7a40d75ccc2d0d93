package projected

import (
	"context"
	"strconv"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/volumemanager/internal/volume"
)

// changing has objects that are edited between any two reads.
type changing struct {
	volume.Objects
	version int
}

func (c *changing) ConfigMap(context.Context, types.UID, string, string) (*v1.ConfigMap, error) {
	c.version++
	return &v1.ConfigMap{Data: map[string]string{"k": strconv.Itoa(c.version)}}, nil
}

func (c *changing) Secret(context.Context, types.UID, string, string) (*v1.Secret, error) {
	c.version++
	return &v1.Secret{Data: map[string][]byte{"k": []byte(strconv.Itoa(c.version))}}, nil
}

func TestAVolumesFilesComeFromOneVersionOfAnObject(t *testing.T) {
	var projection v1.ProjectedVolumeSource
	for _, suffix := range []string{"a", "b"} {
		projection.Sources = append(projection.Sources,
			v1.VolumeProjection{Secret: &v1.SecretProjection{Items: []v1.KeyToPath{{Key: "k", Path: "secret-" + suffix}}}},
			v1.VolumeProjection{ConfigMap: &v1.ConfigMapProjection{Items: []v1.KeyToPath{{Key: "k", Path: "config-" + suffix}}}})
	}
	c := &content{objects: &changing{}, pod: &v1.Pod{}, reserve: unlimited, files: files{}}
	if err := c.gather(t.Context(), &projection); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{"secret-a": "1", "secret-b": "1", "config-a": "2", "config-b": "2"} {
		if got := string(c.files[path].data); got != want {
			t.Errorf("%s is from version %q, want %s", path, got, want)
		}
	}
}
