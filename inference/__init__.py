"""What do detections say about dark matter?"""
