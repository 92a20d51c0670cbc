"""frcnn serve"""

from frcnn.config.job import Job
from frcnn.config.settings import ServeSettings
from frcnn.errors import import_extra

HELP = """
Serve a model: a page to drop images on, an HTTP API, and a Label Studio ML backend. Ctrl-C stops it.

Examples:
  frcnn serve ckpt_path=best
  frcnn serve ckpt_path=model.onnx host=0.0.0.0 port=9000
  frcnn serve ckpt_path=best label_studio_url=http://localhost:8080
  curl -F image=@photo.jpg http://127.0.0.1:8000/detect

Keys:
  ckpt_path         best, last, a checkpoint or an .onnx file; runs_dir and run_dir say where to look
  host              the address to listen on (127.0.0.1); 0.0.0.0 lets in other machines that have the token
  port              the port (8000); 0 takes a free one
  token             what callers must present (default: FRCNN_TOKEN, or a new one if host is not this machine alone)
  label_studio_url  the Label Studio to fetch images from, with the token in LABEL_STUDIO_API_KEY
  threshold, classes, tile   as in `frcnn predict`; a request may give its own
  agnostic_nms      true keeps one box an object, whatever its class (default: only for Label Studio)
  batch_size        waiting images that share a pass (default: 8 on a GPU, else 1)
  size, proposals, tile_overlap, trainer.accelerator   as in `frcnn predict`
  model.max_detections, model.score_floor, model.nms_iou, model.test_flip   replace the checkpoint's own
"""


def run(job: Job[ServeSettings]) -> None:
    for module in ("fastapi", "python_multipart", "uvicorn"):
        import_extra(module, extra="serve")

    from frcnn.serving.server import access_token, listen, serve
    from frcnn.serving.studio_client import StudioClient

    settings = job.settings
    studio = StudioClient(settings.label_studio_url) if settings.label_studio_url else None
    with listen(settings.host, settings.port) as listener:  # first, since PyTorch and the model take a while
        token = access_token(settings.token, listener)

        from frcnn.inference.loading import load_detector
        from frcnn.runs.description import announced_checkpoint
        from frcnn.serving.app import create_app
        from frcnn.serving.model import ServedModel

        file = announced_checkpoint(settings, job.run_keys)
        with ServedModel(load_detector(file, settings), file, settings) as model:
            serve(create_app(model, token=token.value, studio=studio), listener, token)
